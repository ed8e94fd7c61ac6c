//! Settings, from a builder or from `TALLOW_CONF`.

mod reports;
mod safety;

use std::str::FromStr;
use std::time::Duration;

use crate::Size;
pub(crate) use reports::Reports;
pub use reports::{Backtraces, parse_backtraces};

const VARIABLE: &str = "TALLOW_CONF";

/// tallow's settings.
///
/// `TALLOW_CONF=key:value,key:value` has a key for each method, and wins over it.
///
/// ```no_run
/// use tallow::{Config, Size};
///
/// Config::default().limit(Size::percent(50.0)).install()?;
/// # Ok::<(), tallow::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use = "settings take effect through `install`"]
pub struct Config {
    pub(crate) enabled: bool,
    pub(crate) card: CardSettings,
    pub(crate) overflow: Size,
    pub(crate) recycle_events: bool,
    pub(crate) captures: Captures,
    pub(crate) graph_pool: bool,
    pub(crate) peer_access: bool,
    pub(crate) registrable: bool,
    debug: bool,
    pub(crate) quarantine: Size,
    pub(crate) observe_only: bool,
    pub(crate) reports: Reports,
    /// `None` leaves it to `background`.
    pub(crate) release_idle_after: Option<Duration>,
    pub(crate) background: bool,
}

/// The settings that steer a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CardSettings {
    /// How far a pool may grow past its most allocated bytes before it moves pages instead.
    pub(crate) slack: Size,
    /// How much of the card idle pages must leave free.
    pub(crate) headroom: Option<Size>,
    pub(crate) limit: Option<Size>,
    pub(crate) guard_pages: bool,
}

/// How tallow learns that a stream is being captured into a CUDA graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Captures {
    /// From the calls that begin and end a capture, which saves a question to the driver at each
    /// allocation and free. Only for programs that begin every capture through cudarc.
    Hooked,
    /// By asking the driver at each allocation and free, so that captures that are begun through
    /// the CUDA runtime, or by another library, are seen too.
    #[default]
    Ask,
}

/// A setting that was not understood.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{VARIABLE}: {0}")]
pub struct ConfigError(String);

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: true,
            card: CardSettings {
                slack: Size::percent(2.0),
                headroom: None,
                limit: None,
                guard_pages: false,
            },
            overflow: Size::bytes(0),
            recycle_events: false,
            captures: Captures::default(),
            graph_pool: false,
            peer_access: true,
            registrable: false,
            debug: false,
            quarantine: Size::bytes(256 << 20),
            observe_only: false,
            reports: Reports::default(),
            release_idle_after: None,
            background: true,
        }
    }
}

impl Config {
    /// With `false` the driver allocates, so that a program can be compared with itself.
    pub fn enabled(mut self, enabled: bool) -> Self {
        self.enabled = enabled;
        self
    }

    /// How far a pool may grow beyond its most allocated bytes before it moves idle pages instead:
    /// more costs memory and saves driver calls. A percentage is of those bytes.
    pub fn slack(mut self, slack: impl Into<Size>) -> Self {
        self.card.slack = slack.into();
        self
    }

    /// The most memory that the process may have on each GPU. A percentage is of the card.
    pub fn limit(mut self, limit: impl Into<Size>) -> Self {
        self.card.limit = Some(limit.into());
        self
    }

    /// How much of each card idle pages must leave free for cuBLAS, NCCL and others that allocate
    /// behind tallow's back. Live blocks may still take it. A percentage is of the card.
    pub fn headroom(mut self, headroom: impl Into<Size>) -> Self {
        self.card.headroom = Some(headroom.into());
        self
    }

    /// How much host memory may stand in for each GPU's when that is full, so that a job slows
    /// down instead of failing. A percentage is of the card. Default: none.
    pub fn overflow(mut self, overflow: impl Into<Size>) -> Self {
        self.overflow = overflow.into();
        self
    }

    /// Has a thread of tallow's look once every `period`, and give back to the driver what no pool
    /// has needed since it last looked.
    /// A period is at least 10 ms; in `TALLOW_CONF` it is written as in `30s` or `5min`. With
    /// [`Duration::MAX`], or `never`, idle pages stay until they are asked for.
    ///
    /// Without this it looks every 30 s, and is more careful: it leaves pinned memory, what a
    /// release threshold asks to keep, and some room in a pool that is still in use.
    pub fn release_idle_after(mut self, period: Duration) -> Self {
        self.release_idle_after = Some(period.max(Duration::from_millis(10)));
        self
    }

    /// With `false` the process keeps to itself. It does not answer `tallow top` and its like,
    /// neither asks other processes for room nor makes room for them, and has no thread of tallow's
    /// unless [`Self::release_idle_after`] asks for one.
    pub fn background(mut self, background: bool) -> Self {
        self.background = background;
        self
    }

    /// Whether events that were destroyed without ever being recorded are handed out again,
    /// which saves candle four driver calls for each tensor. Only for programs that record their
    /// events through cudarc, and not through the CUDA runtime, launch attributes or graph nodes.
    pub fn recycle_events(mut self, recycle: bool) -> Self {
        self.recycle_events = recycle;
        self
    }

    /// How tallow learns of graph captures.
    pub fn captures(mut self, captures: Captures) -> Self {
        self.captures = captures;
        self
    }

    /// Every key of `TALLOW_CONF`.
    pub fn keys() -> impl Iterator<Item = &'static str> {
        KEYS.iter().map(|&(key, _)| key)
    }

    /// These settings, overridden by `TALLOW_CONF`.
    ///
    /// # Errors
    ///
    /// If a setting there is wrong.
    pub fn with_environment(self) -> Result<Self, ConfigError> {
        match std::env::var_os(VARIABLE).map(std::ffi::OsString::into_string) {
            None => Ok(self),
            Some(Ok(text)) => self.with_text(&text),
            Some(Err(text)) => Err(ConfigError(format!("{text:?} is not UTF-8"))),
        }
    }

    fn with_text(self, text: &str) -> Result<Self, ConfigError> {
        let mut settings = text
            .split(',')
            .map(str::trim)
            .filter(|setting| !setting.is_empty());
        settings.try_fold(self, |config, setting| {
            let keys = || Self::keys().collect::<Vec<_>>().join(", ");
            let (key, value) = setting.split_once(':').ok_or_else(|| {
                ConfigError(format!(
                    "{setting:?} is not of the form key:value; the keys are {}",
                    keys()
                ))
            })?;
            let (key, value) = (key.trim(), value.trim());
            let (_, set) = KEYS
                .iter()
                .find(|(known, _)| *known == key)
                .ok_or_else(|| {
                    ConfigError(format!("unknown key {key:?}; the keys are {}", keys()))
                })?;
            if let Some(other) = setting_inside(value) {
                return Err(ConfigError(format!(
                    "the value of {key} runs on into {other:?}; put a comma between settings"
                )));
            }
            set(config, value).map_err(|why| ConfigError(format!("bad value for {key}: {why}")))
        })
    }
}

/// Reads the syntax of `TALLOW_CONF`.
impl FromStr for Config {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        Self::default().with_text(text)
    }
}

type Setter = fn(Config, &str) -> Result<Config, String>;

const KEYS: &[(&str, Setter)] = &[
    ("enabled", |config, text| Ok(config.enabled(switch(text)?))),
    ("slack", |config, text| Ok(config.slack(size(text)?))),
    ("limit", |config, text| Ok(config.limit(size(text)?))),
    ("headroom", |config, text| Ok(config.headroom(size(text)?))),
    ("overflow", |config, text| Ok(config.overflow(size(text)?))),
    ("release_idle_after", |config, text| {
        Ok(config.release_idle_after(period(text)?))
    }),
    ("background", |config, text| {
        Ok(config.background(switch(text)?))
    }),
    ("recycle_events", |config, text| {
        Ok(config.recycle_events(switch(text)?))
    }),
    ("captures", |config, text| {
        Ok(config.captures(choice(
            text,
            &[("hooked", Captures::Hooked), ("ask", Captures::Ask)],
        )?))
    }),
    ("observe_only", |config, text| {
        Ok(config.observe_only(switch(text)?))
    }),
    ("trace", |config, text| {
        Ok(config.trace(reports::path(text)?))
    }),
    ("trace_ring", |config, text| {
        Ok(config.trace_ring(reports::count(text)?))
    }),
    ("backtraces", |config, text| {
        Ok(config.backtraces(parse_backtraces(text)?))
    }),
    ("live_at_exit", |config, text| {
        Ok(config.live_at_exit(switch(text)?))
    }),
    ("graph_pool", |config, text| {
        Ok(config.graph_pool(switch(text)?))
    }),
    ("peer_access", |config, text| {
        Ok(config.peer_access(switch(text)?))
    }),
    ("registrable", |config, text| {
        Ok(config.registrable(switch(text)?))
    }),
    ("debug", |config, text| Ok(config.debug(switch(text)?))),
    ("quarantine", |config, text| {
        Ok(config.quarantine(size(text)?))
    }),
    ("guard_pages", |config, text| {
        Ok(config.guard_pages(switch(text)?))
    }),
];

/// A further setting after the wrong separator, which would pass for part of a file's name.
fn setting_inside(value: &str) -> Option<&str> {
    let mut separators = value.match_indices(|c: char| c.is_whitespace() || ";:|&".contains(c));
    separators.find_map(|(start, separator)| {
        let rest = value[start + separator.len()..].trim_start();
        let word = rest.split_once([':', '='])?.0.trim_end();
        let is_known = Config::keys().any(|key| key == word);
        // Spaces are usual in names and semicolons are not, so there a misspelt key counts too.
        let could_be_key = word.chars().all(|c| c.is_ascii_alphabetic() || c == '_');
        (is_known || (separator == ";" && could_be_key)).then_some(rest)
    })
}

fn switch(text: &str) -> Result<bool, String> {
    choice(text, &[("true", true), ("false", false)])
}

fn period(text: &str) -> Result<Duration, String> {
    match text.eq_ignore_ascii_case("never") {
        true => Ok(Duration::MAX),
        false => humantime::parse_duration(text).map_err(|why| format!("{text:?}: {why}")),
    }
}

fn size(text: &str) -> Result<Size, String> {
    text.parse()
        .map_err(|error: crate::SizeError| error.to_string())
}

fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text));
    chosen.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("{text:?} is not one of {}", names.join(", "))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        text.parse::<Config>().unwrap_err().to_string()
    }

    #[test]
    fn text_and_builder_agree() {
        let built = Config::default()
            .enabled(false)
            .limit(3 << 30)
            .slack(Size::percent(5.0));
        assert_eq!(" enabled : False, limit:3 GiB,slack:5%,".parse(), Ok(built));
        assert_eq!("".parse(), Ok(Config::default()));
    }

    #[test]
    fn a_setting_is_never_taken_for_part_of_a_name() {
        for separator in [";", "; ", " ", "\n", "|", "&", ":"] {
            for other in ["limit:1MiB", "limit = 1MiB"] {
                assert_eq!(
                    refusal(&format!("trace:a.csv{separator}{other}")),
                    format!(
                        "TALLOW_CONF: the value of trace runs on into {other:?}; put a comma \
                         between settings"
                    )
                );
            }
        }
        assert!(refusal("trace:a.csv;limt:1MiB").contains("\"limt:1MiB\""));
        for name in ["run at 12:30.csv", "limit=1/a;b.csv", "no limit/a:b.csv"] {
            let parsed = format!("trace:{name}").parse();
            assert_eq!(parsed, Ok(Config::default().trace(name)));
        }
    }

    #[test]
    fn a_refusal_names_the_culprit_and_what_would_do() {
        let unknown = refusal("limit:1GB,slak:3%");
        assert!(unknown.contains("\"slak\"") && Config::keys().all(|key| unknown.contains(key)));
        assert!(
            refusal("enabled=false").contains("\"enabled=false\" is not of the form key:value")
        );
        assert!(refusal("enabled:maybe").ends_with("enabled: \"maybe\" is not one of true, false"));
        let size = refusal("limit:lots");
        assert!(size.contains("limit") && size.contains("lots"), "{size}");
    }
}
