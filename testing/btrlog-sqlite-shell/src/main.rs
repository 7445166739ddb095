//! Runs each line of stdin on one connection, and answers with a line: `ok` and the rows, or `error` and the cause.
//!
//! | Line | Meaning |
//! |---|---|
//! | `.open URI`, `.close` | |
//! | `.crash N` | Die at SQLite's Nth change of a file or a lock from now, as if killed |
//! | `.fail N` | Fail its Nth write from now, as a full disk does |
//! | `.memory` | The most KiB of memory that the process has had |
//! | Any other | SQL |
//!
//! It uses the SQLite that is built in. With `BTRLOG_SQLITE_LIBRARY`, it loads the extension into that one instead.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::mem::transmute;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use rusqlite::ffi::{self, sqlite3, sqlite3_vfs};

static STEPS_TO_CRASH: AtomicI64 = AtomicI64::new(0);
static WRITES_TO_FAILURE: AtomicI64 = AtomicI64::new(0);

fn step() {
    if STEPS_TO_CRASH.fetch_sub(1, SeqCst) == 1 {
        // SAFETY: it takes no pointer.
        unsafe { libc::raise(libc::SIGKILL) };
    }
}

unsafe extern "C" fn write(file: c_int, bytes: *const c_void, size: usize, offset: i64) -> isize {
    step();
    // SAFETY: these are the arguments of the call that this stands in for, as in those below.
    unsafe {
        if WRITES_TO_FAILURE.fetch_sub(1, SeqCst) == 1 {
            *libc::__errno_location() = libc::ENOSPC;
            return -1;
        }
        libc::pwrite(file, bytes, size, offset)
    }
}

unsafe extern "C" fn truncate(file: c_int, size: i64) -> c_int {
    step();
    // SAFETY: as above.
    unsafe { libc::ftruncate(file, size) }
}

unsafe extern "C" fn unlink(path: *const c_char) -> c_int {
    step();
    // SAFETY: as above.
    unsafe { libc::unlink(path) }
}

unsafe extern "C" fn control(file: c_int, command: c_int, argument: *mut c_void) -> c_int {
    step();
    // SAFETY: as above.
    unsafe { libc::fcntl(file, command, argument) }
}

unsafe extern "C" fn add_row(rows: *mut c_void, count: c_int, values: *mut *mut c_char, _: *mut *mut c_char) -> c_int {
    // SAFETY: `run` passes its list of rows, and SQLite that many values.
    unsafe {
        let text = |value: &*mut c_char| value.as_ref().map_or("".into(), |it| CStr::from_ptr(it).to_string_lossy());
        let values: Vec<_> = std::slice::from_raw_parts(values, count as usize).iter().map(text).collect();
        (*rows.cast::<Vec<String>>()).push(values.join("|"));
    }
    0
}

/// Calls a function of the chosen SQLite.
macro_rules! call {
    ($shell:expr, $name:ident, fn($($parameter:ty),*) -> $output:ty $(, $argument:expr)*) => {{
        type Function = unsafe extern "C" fn($($parameter),*) -> $output;
        let function: Function = match $shell.library {
            None => ffi::$name,
            Some(library) => transmute::<*mut c_void, Function>(libc::dlsym(library, concat!(stringify!($name), "\0").as_ptr().cast())),
        };
        function($($argument),*)
    }};
}

struct Shell {
    library: Option<*mut c_void>,
    connection: *mut sqlite3,
}

impl Shell {
    fn start() -> Shell {
        let name = std::env::var("BTRLOG_SQLITE_LIBRARY").ok().map(|name| CString::new(name).unwrap());
        // SAFETY: the library is SQLite, and each stand-in has the type of the call that it replaces.
        unsafe {
            let library = name.map(|name| libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_DEEPBIND));
            assert!(library.is_none_or(|library| !library.is_null()), "cannot load BTRLOG_SQLITE_LIBRARY");
            let mut shell = Shell { library, connection: null_mut() };
            if library.is_some() {
                shell.open(":memory:").unwrap();
                call!(shell, sqlite3_enable_load_extension, fn(*mut sqlite3, c_int) -> c_int, shell.connection, 1);
                let extension = std::env::current_exe().unwrap().with_file_name("deps/libbtrlog_sqlite");
                shell.run(&format!("SELECT load_extension('{}')", extension.display())).unwrap();
            } else {
                btrlog_sqlite::register().unwrap();
            }
            let vfs = call!(shell, sqlite3_vfs_find, fn(*const c_char) -> *mut sqlite3_vfs, null());
            let (set, get) = ((*vfs).xSetSystemCall.unwrap(), (*vfs).xGetSystemCall.unwrap());
            let pwrite = if get(vfs, c"pwrite64".as_ptr()).is_some() { c"pwrite64" } else { c"pwrite" };
            let calls = [
                (pwrite, write as *const ()),
                (c"ftruncate", truncate as _),
                (c"unlink", unlink as _),
                (c"fcntl", control as _),
            ];
            for (name, call) in calls {
                assert_eq!(set(vfs, name.as_ptr(), transmute::<*const (), ffi::sqlite3_syscall_ptr>(call)), 0);
            }
            shell
        }
    }

    fn close(&mut self) {
        // SAFETY: the connection is open or null.
        unsafe { call!(self, sqlite3_close, fn(*mut sqlite3) -> c_int, self.connection) };
        self.connection = null_mut();
    }

    fn check(&self, outcome: c_int) -> Result<(), String> {
        // SAFETY: the connection is open or null, and its message is a string.
        let message =
            unsafe { CStr::from_ptr(call!(self, sqlite3_errmsg, fn(*mut sqlite3) -> *const c_char, self.connection)) };
        if outcome == 0 { Ok(()) } else { Err(message.to_string_lossy().into()) }
    }

    fn open(&mut self, uri: &str) -> Result<(), String> {
        self.close();
        let (uri, flags) =
            (CString::new(uri).unwrap(), ffi::SQLITE_OPEN_READWRITE | ffi::SQLITE_OPEN_CREATE | ffi::SQLITE_OPEN_URI);
        type Name = *const c_char;
        let connection = &raw mut self.connection;
        // SAFETY: the pointers are to live values.
        self.check(unsafe {
            call!(
                self,
                sqlite3_open_v2,
                fn(Name, *mut *mut sqlite3, c_int, Name) -> c_int,
                uri.as_ptr(),
                connection,
                flags,
                null()
            )
        })
    }

    fn run(&self, sql: &str) -> Result<String, String> {
        type Callback = Option<unsafe extern "C" fn(*mut c_void, c_int, *mut *mut c_char, *mut *mut c_char) -> c_int>;
        let (sql, mut rows) = (CString::new(sql).unwrap(), Vec::<String>::new());
        // SAFETY: the pointers are to live values.
        let outcome = unsafe {
            call!(
                self,
                sqlite3_exec,
                fn(*mut sqlite3, *const c_char, Callback, *mut c_void, *mut *mut c_char) -> c_int,
                self.connection,
                sql.as_ptr(),
                Some(add_row),
                (&raw mut rows).cast(),
                null_mut()
            )
        };
        self.check(outcome).map(|()| rows.join(" "))
    }
}

fn peak_memory() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap().trim_end_matches("kB").trim().into()
}

fn main() {
    let mut shell = Shell::start();
    for line in std::io::stdin().lines().map(Result::unwrap) {
        let set = |counter: &AtomicI64, count: &str| Ok(counter.swap(count.parse().unwrap(), SeqCst).to_string());
        let outcome = match line.split_once(' ').unwrap_or((&line, "")) {
            (".open", uri) => shell.open(uri).map(|()| String::new()),
            (".close", _) => {
                shell.close();
                Ok(String::new())
            }
            (".crash", count) => set(&STEPS_TO_CRASH, count),
            (".fail", count) => set(&WRITES_TO_FAILURE, count),
            (".memory", _) => Ok(peak_memory()),
            _ => shell.run(&line),
        };
        match outcome {
            Ok(rows) => println!("ok {rows}"),
            Err(message) => println!("error {message}"),
        }
    }
}
