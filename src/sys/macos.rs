//! The only `unsafe` code on macOS: a file's access control list, which is no extended attribute there.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::NonNull;

unsafe extern "C" {
    fn acl_get_fd(fd: c_int) -> *mut c_void;
    fn acl_set_fd(fd: c_int, acl: *mut c_void) -> c_int;
    fn acl_init(count: c_int) -> *mut c_void;
    fn acl_from_text(text: *const c_char) -> *mut c_void;
    fn acl_to_text(acl: *mut c_void, length: *mut isize) -> *mut c_char;
    fn acl_free(object: *mut c_void) -> c_int;
}

/// A list, or a list's text, that the C library has allocated.
struct Allocated(NonNull<c_void>);

impl Allocated {
    fn new(object: *mut c_void) -> io::Result<Self> {
        NonNull::new(object).map(Self).ok_or_else(io::Error::last_os_error)
    }
}

impl Drop for Allocated {
    fn drop(&mut self) {
        // SAFETY: one of the functions above has returned the pointer, and nothing else frees it.
        unsafe { acl_free(self.0.as_ptr()) };
    }
}

/// Returns the list as text, or `None` if the file has none.
pub fn access_control_list(file: impl AsFd) -> io::Result<Option<Vec<u8>>> {
    // SAFETY: the descriptor is open.
    let list = match Allocated::new(unsafe { acl_get_fd(file.as_fd().as_raw_fd()) }) {
        Err(error)
            if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTSUP | libc::EOPNOTSUPP)) =>
        {
            return Ok(None);
        }
        list => list?,
    };
    // SAFETY: the list is valid, and the length may be null.
    let text = Allocated::new(unsafe { acl_to_text(list.0.as_ptr(), std::ptr::null_mut()) }.cast())?;
    // SAFETY: the text ends in a zero, and is copied before it is freed.
    Ok(Some(unsafe { CStr::from_ptr(text.0.as_ptr().cast()) }.to_bytes().into()))
}

/// Sets a file's list from its text. `None` removes the list.
pub fn set_access_control_list(file: impl AsFd, text: Option<&[u8]>) -> io::Result<()> {
    let text = text.map(CString::new).transpose()?;
    // SAFETY: the text ends in a zero, and outlives the call.
    let list = Allocated::new(unsafe {
        text.as_ref().map_or_else(|| acl_init(0), |text| acl_from_text(text.as_ptr()))
    })?;
    // SAFETY: the descriptor is open, and the list is valid.
    match unsafe { acl_set_fd(file.as_fd().as_raw_fd(), list.0.as_ptr()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
