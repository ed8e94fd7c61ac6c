//! Just enough to write JSON, so that programs need no library for it.

pub(super) struct Json(String);

impl Json {
    pub(super) fn object<const N: usize>(fields: [(&str, Self); N]) -> Self {
        let fields = fields.map(|(key, Self(value))| format!("\"{key}\":{value}"));
        Self(format!("{{{}}}", fields.join(",")))
    }
}

/// An object of `key: value` pairs, whose values are anything that turns into [`Json`].
macro_rules! object {
    ($($key:ident: $value:expr),* $(,)?) => {
        Json::object([$((stringify!($key), Json::from($value))),*])
    };
}

pub(super) use object;

impl From<Json> for String {
    fn from(Json(text): Json) -> Self {
        text
    }
}

impl From<u64> for Json {
    fn from(number: u64) -> Self {
        Self(number.to_string())
    }
}

impl From<bool> for Json {
    fn from(is_true: bool) -> Self {
        Self(is_true.to_string())
    }
}

impl From<&str> for Json {
    fn from(text: &str) -> Self {
        let mut quoted = String::from('"');
        for character in text.chars() {
            match character {
                '"' | '\\' | ..' ' => quoted += &format!("\\u{:04x}", character as u32),
                _ => quoted.push(character),
            }
        }
        Self(quoted + "\"")
    }
}

impl From<String> for Json {
    fn from(text: String) -> Self {
        text.as_str().into()
    }
}

impl<T: Into<Self>> From<Option<T>> for Json {
    fn from(value: Option<T>) -> Self {
        value.map_or_else(|| Self("null".into()), T::into)
    }
}

impl<T: Into<Self>> FromIterator<T> for Json {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let items: Vec<_> = items.into_iter().map(|item| item.into().0).collect();
        Self(format!("[{}]", items.join(",")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_library_reads_what_is_written() {
        let text = "\"a\\\n\0\x1b é\u{2028}";
        let written =
            object! { text: text, list: Json::from_iter([Some(u64::MAX), None]), on: true };
        let read: Value = serde_json::from_str(&String::from(written)).unwrap();
        assert_eq!(
            read,
            json!({ "text": text, "list": [u64::MAX, null], "on": true })
        );
    }
}
