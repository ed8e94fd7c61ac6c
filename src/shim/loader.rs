//! glibc's dynamic loader, as far as the shim needs it.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::fs::{self, File};
use std::io::{self, Write};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, NonNull};

use super::{Error, Object, defines};

/// A loaded object. It is never closed, so its addresses stay valid.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Library(NonNull<c_void>);

// SAFETY: the loader takes a handle from any thread.
unsafe impl Send for Library {}
// SAFETY: as above, and from several at once.
unsafe impl Sync for Library {}

impl Library {
    /// Opens the driver called `name`.
    pub(super) fn open(name: &CStr) -> Result<Self, Error> {
        dlopen(Some(name), 0).map_err(Error::NoDriver)
    }

    /// Loads `object` from memory.
    pub(super) fn load(object: &Object) -> Result<Self, Error> {
        let path = memory_file(&object.to_bytes()).map_err(|e| Error::Refused(e.to_string()))?;
        let library = dlopen(Some(&path), 0).map_err(Error::Refused)?;
        // Before 2.28, glibc moved absolute symbols along with their object.
        if !defines(library, object.symbols) {
            return Err(Error::Unsupported);
        }
        Ok(library)
    }

    /// The object that `name` leads to, if it is loaded already.
    pub(super) fn loaded(name: &CStr) -> Option<Self> {
        dlopen(Some(name), libc::RTLD_NOLOAD).ok()
    }

    /// The program, with all that it links or has opened globally.
    pub(super) fn program() -> Self {
        dlopen(None, 0).expect("the program is loaded")
    }

    /// The program, and then each loaded object.
    pub(super) fn all() -> impl Iterator<Item = Self> {
        unsafe extern "C" fn add(
            object: *mut libc::dl_phdr_info,
            _: usize,
            paths: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader gives a string for each object, and `paths` is the vector below.
            unsafe {
                (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).into())
            };
            0
        }
        let mut paths = Vec::<CString>::new();
        // SAFETY: the vector outlasts the call.
        unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) };
        let objects = paths.into_iter().filter_map(|path| Self::loaded(&path));
        std::iter::once(Self::program()).chain(objects)
    }

    /// The shared library that holds this code, now kept for good. `None` if the program holds it.
    pub(super) fn pin_own() -> Option<Self> {
        let own = object_at(Self::pin_own as *const () as usize)?;
        // SAFETY: `getauxval` takes any key.
        let program = object_at(unsafe { libc::getauxval(libc::AT_PHDR) } as usize)?;
        if own.dli_fbase == program.dli_fbase {
            return None;
        }
        Self::loaded(path_of(&own))
    }

    /// The address of `name` in this object or one that it depends on.
    pub(super) fn symbol(self, name: &CStr) -> Option<usize> {
        // SAFETY: the handle is open and the name ends in a null.
        let address = unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) };
        (!address.is_null()).then_some(address as usize)
    }

    /// The path of the object in which [`Self::symbol`] finds `name`.
    pub(super) fn path_of_definer(self, name: &CStr) -> Option<CString> {
        Some(path_of(&object_at(self.symbol(name)?)?).to_owned())
    }

    /// Whether this object's folder has a file called `name`.
    pub(super) fn has_sibling(self, name: &CStr) -> bool {
        let mut folder = [0 as c_char; libc::PATH_MAX as usize];
        let buffer = folder.as_mut_ptr();
        // SAFETY: the handle is open. This request writes one path, with its null.
        let folder = unsafe {
            libc::dlinfo(self.0.as_ptr(), libc::RTLD_DI_ORIGIN, buffer.cast());
            CStr::from_ptr(buffer)
        };
        let [folder, name] = [folder, name].map(|text| OsStr::from_bytes(text.to_bytes()));
        Path::new(folder).join(name).exists()
    }
}

fn dlopen(name: Option<&CStr>, flags: c_int) -> Result<Library, String> {
    let name = name.map_or(ptr::null(), CStr::as_ptr);
    let flags = flags | libc::RTLD_LAZY | libc::RTLD_LOCAL;
    // SAFETY: the name is null or ends in one. Only the driver's initialisers can run.
    if let Some(handle) = NonNull::new(unsafe { libc::dlopen(name, flags) }) {
        return Ok(Library(handle));
    }
    // SAFETY: the message is null, or a string that lasts until this thread's next loader call.
    Err(unsafe {
        NonNull::new(libc::dlerror())
            .map(|message| CStr::from_ptr(message.as_ptr()).to_string_lossy().into())
            .unwrap_or_default()
    })
}

fn object_at(address: usize) -> Option<libc::Dl_info> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: `dladdr` takes any address, and has filled `info` unless it returns 0.
    unsafe { (libc::dladdr(address as _, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }
}

fn path_of(object: &libc::Dl_info) -> &CStr {
    // SAFETY: `dladdr` gives the loader's own string, and the object is still loaded.
    unsafe { CStr::from_ptr(object.dli_fname) }
}

/// The path of a new file in memory that holds `contents`.
fn memory_file(contents: &[u8]) -> io::Result<CString> {
    // SAFETY: the name ends in a null. The system call predates glibc's wrapper.
    let descriptor = unsafe {
        libc::syscall(
            libc::SYS_memfd_create,
            c"tallow".as_ptr(),
            libc::MFD_CLOEXEC,
        )
    };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nobody else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor as c_int) };
    file.write_all(contents)?;
    // A debugger opens this path too, and under `self` it would read from a pipe of its own.
    let process = fs::read_link("/proc/self")?;
    // Left open: the loader knows objects by path, and would mistake the number's next file for it.
    let path = format!("/proc/{}/fd/{}", process.display(), file.into_raw_fd());
    Ok(CString::new(path)?)
}

/// Has `handler` run in the child after each fork.
pub(crate) fn on_fork(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function, and the C library forgets it if its code is unloaded.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
}

/// Has `handler` run when the process exits normally.
pub(crate) fn on_exit(handler: extern "C" fn()) {
    // SAFETY: the handler is a safe function, and the C library runs it if its code is unloaded.
    unsafe { libc::atexit(handler) };
}

/// Writes a message of tallow's to standard error, without the standard library's lock, whose holder
/// may be waiting for this thread.
pub(crate) fn print_error(text: &str) {
    // SAFETY: the descriptor is only written to, and is not closed.
    let mut stream = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
    // A failure of standard error cannot be reported anywhere.
    let _ = stream.write_all(format!("tallow: {text}\n").as_bytes());
}

/// Runs `work` with every signal blocked. A thread that it starts keeps them blocked.
pub(crate) fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = work();
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    result
}

#[cfg(test)]
mod tests {
    use super::super::{Names, Outcome, PRELOAD_MARK};
    use super::*;

    const ENTRIES: &[(&CStr, usize)] = &[(c"ns_get16", 0x1000), (c"only_ours", 0x2000)];

    /// A part of glibc that the tests do not link stands in for the driver.
    fn names(alias: &'static CStr, host: &'static CStr) -> Names {
        Names {
            driver: c"libresolv.so.2",
            alias,
            host,
            landmark: c"ns_get32",
        }
    }

    fn arm(names: Names) -> Result<Outcome, Error> {
        names.arm(names.open(false)?, ENTRIES)
    }

    fn occupy(soname: &CStr, symbols: &[(&'static CStr, usize)]) {
        let needed = &[];
        Library::load(&Object {
            soname,
            needed,
            symbols,
        })
        .unwrap();
    }

    #[test]
    fn the_alias_leads_to_our_entries_and_then_to_the_driver() {
        let names = names(c"libfree.so", c"libfree-host.so");
        assert_eq!(arm(names), Ok(Outcome::Armed));

        let opened = Library::open(names.alias).unwrap();
        let driver = Library::open(names.driver).unwrap();
        let (name, address) = ENTRIES[0];
        assert_eq!(opened.symbol(name), Some(address));
        assert_ne!(driver.symbol(name), Some(address));
        assert_eq!(Library::program().symbol(name), None);
        let definer = opened.path_of_definer(names.landmark).unwrap();
        assert!(Library::loaded(&definer) == Some(driver));
        let host = Library::loaded(names.host).unwrap();
        assert_eq!(host.symbol(c"only_ours"), Some(0x2000));
    }

    #[test]
    fn the_shim_offers_no_function_that_the_driver_lacks() {
        let names = names(c"libolder.so", c"libolder-host.so");
        arm(names).unwrap();
        let opened = Library::open(names.alias).unwrap();
        assert_eq!(opened.symbol(c"only_ours"), None);
    }

    #[test]
    fn threads_that_arm_at_once_all_succeed() {
        let names = names(c"libraced.so", c"libraced-host.so");
        for thread in [(); 4].map(|()| std::thread::spawn(move || arm(names))) {
            assert_eq!(thread.join().unwrap(), Ok(Outcome::Armed));
        }
    }

    #[test]
    fn another_process_reads_the_same_object_at_the_loaded_path() {
        let object = Object {
            soname: c"libdebugged.so",
            needed: &[],
            symbols: ENTRIES,
        };
        let path = memory_file(&object.to_bytes()).unwrap();
        let mut debugger = std::process::Command::new("cat");
        let read = debugger.arg(path.to_str().unwrap()).output().unwrap();
        assert_eq!(read.stdout, object.to_bytes());
    }

    #[test]
    fn a_taken_alias_is_too_late() {
        let names = names(c"libtaken.so", c"libtaken-host.so");
        occupy(names.alias, &[]);
        assert_eq!(arm(names), Err(Error::TooLate));
        assert!(Library::loaded(names.host).is_none());
    }

    #[test]
    fn a_driver_opened_under_its_own_name_for_want_of_the_alias_is_too_late() {
        let names = names(c"libnofile.so", c"libnofile-host.so");
        let driver = names.open(true).unwrap();
        assert_eq!(names.arm(driver, ENTRIES), Err(Error::TooLate));
        assert!(driver.library.has_sibling(c"libc.so.6"));
    }

    #[test]
    fn a_taken_alias_does_not_matter_to_a_program_that_links_the_driver() {
        let names = Names {
            driver: c"libc.so.6",
            landmark: c"getpid",
            ..names(c"liblinked.so", c"liblinked-host.so")
        };
        occupy(names.alias, &[]);
        let outcome = names.arm(names.open(false).unwrap(), &[(c"getppid", 0x1000)]);
        assert_eq!(outcome, Ok(Outcome::LinkedOnly));
    }

    #[test]
    fn the_preload_library_serves_the_first_host_only() {
        let names = names(c"libfront.so", c"libfront-host.so");
        occupy(names.alias, &[(PRELOAD_MARK, 0x3000)]);
        assert_eq!(arm(names), Ok(Outcome::Preloaded));
        let other_copy = [(c"ns_get16", 0x4000)];
        let driver = names.open(false).unwrap();
        assert_eq!(names.arm(driver, &other_copy), Err(Error::TooLate));
    }

    #[test]
    fn a_missing_driver_is_named() {
        let names = Names {
            driver: c"libabsent.so.1",
            ..names(c"libabsent.so", c"libabsent-host.so")
        };
        let error = arm(names).unwrap_err();
        assert!(matches!(&error, Error::NoDriver(why) if why.contains("libabsent.so.1")));
    }
}
