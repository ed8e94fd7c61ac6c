//! Getting in front of a driver that is opened at run time.
//!
//! Burn, and cudarc by default, open `libcuda.so` and look every function up on that handle, so
//! linked symbols never see their calls. The *shim* is a shared object without code, made in
//! memory, that takes the name `libcuda.so`, defines tallow's entry points, and depends on the real
//! driver for the rest.
//!
//! A second such object, the *host*, lets the preload library find a tallow that the program has
//! installed itself, so that the process has one allocator.
//!
//! Every function here may take the loader's lock, which a library's constructor holds while it
//! calls CUDA. So none may be called under a lock, and none makes another thread wait: threads that
//! start at once all do the work, and agree on the result.
//!
//! All that depends on the platform is in `loader`.

mod elf;

#[cfg_attr(
    not(all(
        target_os = "linux",
        target_env = "gnu",
        any(target_arch = "x86_64", target_arch = "aarch64")
    )),
    path = "unsupported.rs"
)]
mod loader;

use std::ffi::{CStr, CString};
use std::sync::OnceLock;

pub use elf::Object;
use loader::Library;
pub(crate) use loader::{on_exit, on_fork, print_error, without_signals};

/// The driver's own name, under which linked programs and the CUDA runtime ask for it.
pub const DRIVER: &CStr = c"libcuda.so.1";
/// The name that cudarc tries first.
pub const ALIAS: &CStr = c"libcuda.so";
/// A symbol that only the preload library defines.
const PRELOAD_MARK: &CStr = c"tallow_torch_alloc";

/// A driver function's name, and the address of tallow's function that stands in for it.
pub type EntryPoint = (&'static CStr, usize);

/// How calls through a driver that is opened at run time reach tallow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// Through the shim.
    Armed,
    /// Through the preload library, which hands them to this copy of tallow.
    Preloaded,
    /// They do not, and need not: the program links the driver, so the linked symbols serve it.
    LinkedOnly,
}

/// Why tallow could not get in front of the driver.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The driver could not be opened. Holds the loader's message.
    #[error(
        "no NVIDIA driver was found ({0}): install one, start the container with its GPUs, or \
         run the program under `tallow sim`"
    )]
    NoDriver(String),
    /// The program already holds a handle that leads past tallow.
    #[error(
        "the CUDA driver was opened before tallow was installed: call `tallow::install()` at the \
         top of `main`, before any use of CUDA, or start the program with `tallow run`"
    )]
    TooLate,
    /// There is no shim for this system.
    #[error("tallow needs Linux with glibc 2.28 or later, on x86-64 or AArch64")]
    Unsupported,
    /// The system would not load an object from memory. Holds its message.
    #[error(
        "tallow could not load its shim from memory ({0}): allow `memfd_create` and mount /proc"
    )]
    Refused(String),
}

/// Makes a later `dlopen("libcuda.so")` find those of `entries` that the driver has too. Only the
/// first success does anything.
pub fn arm(entries: &[EntryPoint]) -> Result<Outcome, Error> {
    static OUTCOME: OnceLock<Outcome> = OnceLock::new();
    first_result(&OUTCOME, || CUDA.arm(driver()?, entries))
}

/// Opens the real driver for good. [`driver_symbol`] then never leads back to tallow.
pub(crate) fn open_driver() -> Result<(), Error> {
    driver().map(drop)
}

/// The path of the real driver.
pub fn driver_path() -> Result<CString, Error> {
    let path = driver()?.library.path_of_definer(CUDA.landmark);
    path.ok_or_else(|| Error::NoDriver(format!("{DRIVER:?} is not a CUDA driver")))
}

/// The real driver's function `name`.
pub fn driver_symbol(name: &CStr) -> Option<usize> {
    driver().ok()?.library.symbol(name)
}

/// `names` in the library that defines the first of them: one that is loaded, however privately,
/// or else the first of `libraries` that can be opened.
pub(crate) fn symbols_beside<const N: usize>(
    names: [&CStr; N],
    libraries: &[&CStr],
) -> Option<[Option<usize>; N]> {
    let opened = libraries.iter().filter_map(|name| Library::open(name).ok());
    let path =
        (Library::all().chain(opened)).find_map(|library| library.path_of_definer(names[0]))?;
    let library = Library::loaded(&path)?;
    Some(names.map(|name| library.symbol(name)))
}

/// The entry point `name` of the first copy of tallow that was armed in this process.
pub fn hosted(name: &CStr) -> Option<usize> {
    loaded_symbol(CUDA.host, name)
}

/// The symbol `name` of `library` or of one that it depends on, if the process has loaded it.
pub fn loaded_symbol(library: &CStr, name: &CStr) -> Option<usize> {
    Library::loaded(library)?.symbol(name)
}

/// Whether the process has loaded the driver under its own name, which `tallow run` takes.
pub fn is_driver_loaded_directly() -> bool {
    Library::loaded(DRIVER).is_some_and(|driver| driver.symbol(PRELOAD_MARK).is_none())
}

/// Offers `entries` to [`hosted`] without arming the shim, unless another copy of tallow was first.
pub fn host(entries: &[EntryPoint]) -> Result<(), Error> {
    CUDA.host(entries)
}

fn driver() -> Result<Driver, Error> {
    static WAS_OPEN: OnceLock<bool> = OnceLock::new();
    static OPENED: OnceLock<Driver> = OnceLock::new();
    first_result(&OPENED, || {
        // Settled before any thread opens it, or a second one would take the first for the program.
        let was_open = first_result(&WAS_OPEN, || Ok(Library::loaded(CUDA.driver).is_some()))?;
        CUDA.open(was_open)
    })
}

/// The value in `cell`. While it is empty each thread runs `make`, and the first to finish fills it.
fn first_result<T: Copy>(
    cell: &OnceLock<T>,
    make: impl FnOnce() -> Result<T, Error>,
) -> Result<T, Error> {
    match cell.get() {
        Some(&value) => Ok(value),
        None => make().map(|value| *cell.get_or_init(|| value)),
    }
}

/// The names involved. Tests give others, since a name can be taken only once in a process.
#[derive(Clone, Copy)]
struct Names {
    driver: &'static CStr,
    alias: &'static CStr,
    host: &'static CStr,
    /// A function of the driver that tallow never takes over.
    landmark: &'static CStr,
}

const CUDA: Names = Names {
    driver: DRIVER,
    alias: ALIAS,
    host: c"libtallow-host.so",
    landmark: c"cuDriverGetVersion",
};

#[derive(Clone, Copy)]
struct Driver {
    library: Library,
    /// It was open before tallow came, and has no file under the alias. cudarc then falls back to
    /// the driver's own name, so a free alias does not show that tallow is in time.
    opened_without_alias: bool,
}

impl Names {
    fn open(self, was_open: bool) -> Result<Driver, Error> {
        let mut library = Library::open(self.driver)?;
        if library.symbol(PRELOAD_MARK).is_some() {
            // Under `tallow run` the name belongs to a front that leads to the preload library.
            let path = library.path_of_definer(self.landmark);
            library = path
                .and_then(|path| Library::loaded(&path))
                .unwrap_or(library);
            return Ok(Driver {
                library,
                opened_without_alias: false,
            });
        }
        Ok(Driver {
            library,
            opened_without_alias: was_open && !library.has_sibling(self.alias),
        })
    }

    fn arm(self, driver: Driver, entries: &[EntryPoint]) -> Result<Outcome, Error> {
        let outcome = self.take_alias(driver, entries)?;
        self.host(entries)?;
        // The preload library follows the first host, and it becomes one when first used.
        let is_host = Library::loaded(self.host).is_some_and(|host| defines(host, entries));
        match outcome {
            Outcome::Preloaded if !is_host => Err(Error::TooLate),
            _ => Ok(outcome),
        }
    }

    fn take_alias(self, driver: Driver, entries: &[EntryPoint]) -> Result<Outcome, Error> {
        // A library shares its process with strangers, whom the shim would capture too.
        let extension = Library::pin_own();
        let linked = extension
            .unwrap_or_else(Library::program)
            .symbol(self.landmark)
            .is_some();
        match extension {
            Some(_) if linked => return Ok(Outcome::LinkedOnly),
            None if !linked && driver.opened_without_alias => return Err(Error::TooLate),
            _ => {}
        }

        // Programs find out what the driver can do by looking its functions up.
        let mut offered = entries.to_vec();
        offered.retain(|(name, _)| driver.library.symbol(name).is_some());
        Library::load(&Object {
            soname: self.alias,
            needed: &[self.driver],
            symbols: &offered,
        })?;
        // Not asked earlier: the question alone would give the alias to a driver that is loaded.
        match Library::loaded(self.alias) {
            Some(owner) if defines(owner, &offered) => Ok(Outcome::Armed),
            Some(owner) if owner.symbol(PRELOAD_MARK).is_some() => Ok(Outcome::Preloaded),
            _ if linked => Ok(Outcome::LinkedOnly),
            _ => Err(Error::TooLate),
        }
    }

    fn host(self, entries: &[EntryPoint]) -> Result<(), Error> {
        if Library::loaded(self.host).is_none() {
            Library::pin_own();
            Library::load(&Object {
                soname: self.host,
                needed: &[],
                symbols: entries,
            })?;
        }
        Ok(())
    }
}

/// Whether looking up each of `entries` in `library` gives its address.
fn defines(library: Library, entries: &[EntryPoint]) -> bool {
    (entries.iter()).all(|&(name, address)| library.symbol(name) == Some(address))
}
