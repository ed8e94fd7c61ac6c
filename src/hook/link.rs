//! Symbols that win over the driver's at link time.
//!
//! The crate itself exports no C symbol, or it would take over every program that depends on it.

/// Makes a program that links the CUDA driver, as candle does, call tallow instead.
///
/// Put it at the root of the program's crate, and call [`install`](crate::install) at the top of
/// `main`. Until then every call goes on to the driver. `tallow-candle` does both for its users,
/// and doing it twice is harmless.
///
/// It affects only the program or library that is being linked: other libraries in the process
/// keep the driver.
///
/// ```no_run
/// tallow::link!();
///
/// fn main() -> Result<(), tallow::Error> {
///     tallow::install()?;
///     // Make devices as before, anywhere in the program.
///     Ok(())
/// }
/// ```
#[macro_export]
macro_rules! link {
    () => {
        #[cfg(all(
            target_os = "linux",
            target_env = "gnu",
            any(target_arch = "x86_64", target_arch = "aarch64")
        ))]
        #[allow(unsafe_code)]
        mod __tallow_link {
            use $crate::__define_symbols;

            $crate::__for_each_entry_point!(__define_symbols);
            $crate::__for_each_runtime_function!(__define_symbols);

            // Keeps the linker from passing over this module's object file.
            #[used]
            static ANCHOR: u8 = 0;
        }
    };
}

/// Each symbol is a jump to its entry point. It is weak and conditional so that it can be defined
/// twice, and hidden so that in a library a driver that is already loaded does not win over it.
/// Those of the CUDA runtime stay visible, for the C++ libraries that the program links.
#[doc(hidden)]
#[macro_export]
macro_rules! __define_symbols {
    ($(fn $name:ident($($argument:ident: $type:ty),*) = $body:expr;)*) => {$(
        #[cfg(target_arch = "x86_64")]
        $crate::__define_symbols!($name, "jmp");
        #[cfg(target_arch = "aarch64")]
        $crate::__define_symbols!($name, "b");
    )*};
    ($name:ident, $jump:literal) => {
        ::std::arch::global_asm!(
            concat!(".ifndef .Ltallow_", stringify!($name)),
            concat!(".pushsection .text.tallow_", stringify!($name), ",\"ax\",%progbits"),
            ".p2align 2",
            concat!(".weak ", stringify!($name)),
            ".if {is_of_driver}",
            concat!(".hidden ", stringify!($name)),
            ".endif",
            concat!(".type ", stringify!($name), ",%function"),
            concat!(".Ltallow_", stringify!($name), ":"),
            concat!(stringify!($name), ": ", $jump, " {entry}"),
            ".popsection",
            ".endif",
            is_of_driver = const !matches!(stringify!($name).as_bytes(), [b'c', b'u', b'd', b'a', ..]) as u8,
            entry = sym $crate::__private::entries::$name,
        );
    };
}
