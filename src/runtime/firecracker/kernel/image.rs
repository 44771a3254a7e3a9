//! Turns a kernel, as distributions ship it, into the plain image that Firecracker boots.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use crate::image::layer;
use crate::runtime::version::is_older;

/// The most that a kernel or a module may come to, unpacked.
const MAX_BYTES: u64 = 1 << 30;
const OLDEST: [u32; 2] = [5, 14];

/// Returns the plain image and its release.
pub fn read(path: &Path) -> io::Result<(Vec<u8>, String)> {
    let image = extract_payload(decompress(File::open(path)?)?)?;
    let release = release(&image).ok_or_else(|| io::Error::other("it is not a Linux kernel"))?;
    if !is_for_this_cpu(&image) {
        return Err(io::Error::other(format!("it is not a kernel for {}", std::env::consts::ARCH)));
    } else if is_older(&release, &OLDEST) {
        return Err(io::Error::other(format!("it is Linux {release}, and 5.14 is the oldest that works")));
    }
    Ok((image, release))
}

/// Returns the plain bytes of a stream, in any form that kernels, modules and packages come in.
pub fn inflate<'a>(source: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::with_capacity(256 << 10, source);
    Ok(match source.fill_buf()? {
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(source, false)),
        [0x02, 0x21, 0x4c, 0x18, ..] => Box::new(lz4_flex::frame::FrameDecoder::new(source)),
        _ => layer::inflate(source)?.1,
    })
}

pub fn decompress(source: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match inflate(source)?.take(MAX_BYTES).read_to_end(&mut bytes)? as u64 {
        MAX_BYTES => Err(io::Error::other("it is over the limit of 1 GiB")),
        _ => Ok(bytes),
    }
}

/// Returns the payload of a self-extracting kernel. Any other file comes back as it is.
fn extract_payload(file: Vec<u8>) -> io::Result<Vec<u8>> {
    let number = |at: usize| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
    let has = |at: usize, magic: &[u8]| file.get(at..).is_some_and(|rest| rest.starts_with(magic));
    let place = if has(0x202, b"HdrS") {
        number(0x248).map(|offset| (usize::from(file[0x1f1]) + 1) * 512 + offset).zip(number(0x24c))
    } else if has(4, b"zimg") {
        number(8).zip(number(12))
    } else {
        return Ok(file);
    };
    let payload = place.and_then(|(start, length)| file.get(start..)?.get(..length));
    let payload =
        payload.filter(|payload| payload.len() > 4).ok_or_else(|| io::Error::other("it is cut short"))?;
    // On x86 the plain size follows the stream. Only gzip counts that size as a part of its stream.
    let is_followed = has(0x202, b"HdrS") && !payload.starts_with(&[0x1f, 0x8b]);
    decompress(&payload[..payload.len() - if is_followed { 4 } else { 0 }])
}

fn is_for_this_cpu(image: &[u8]) -> bool {
    const X86_64: [u8; 2] = [62, 0];
    match std::env::consts::ARCH {
        "x86_64" => image.starts_with(b"\x7fELF") && image.get(18..20) == Some(&X86_64),
        _ => image.get(56..60) == Some(b"ARM\x64"),
    }
}

/// Returns the release in the kernel's banner. The release names a folder, so only plain characters are taken.
fn release(image: &[u8]) -> Option<String> {
    const BANNER: &[u8] = b"Linux version ";
    memchr::memmem::find_iter(image, BANNER).find_map(|at| {
        let is_plain = |byte: &&u8| byte.is_ascii_alphanumeric() || b".-+_~".contains(byte);
        let release = String::from_iter(
            image[at + BANNER.len()..].iter().take(64).take_while(is_plain).map(|&byte| char::from(byte)),
        );
        release.starts_with(|first: char| first.is_ascii_digit()).then_some(release)
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    fn bz_image(payload: &[u8], offset: u32, length: u32) -> Vec<u8> {
        let mut file = vec![0; 1024];
        file[0x1f1] = 1;
        file[0x202..0x206].copy_from_slice(b"HdrS");
        file[0x248..0x250].copy_from_slice(&[offset, length].map(u32::to_le_bytes).concat());
        [&file, payload].concat()
    }

    #[test]
    fn a_bzimage_gives_up_its_kernel() {
        let plain = b"Linux version %s, Linux version 6.12.1+deb12-cloud/../x (builder)";
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(plain).unwrap();
        let block = lz4_flex::compress(plain);
        let lz4 = [&[0x02, 0x21, 0x4c, 0x18], &u32::try_from(block.len()).unwrap().to_le_bytes()[..], &block]
            .concat();
        let followed = [zstd::encode_all(&plain[..], 1).unwrap(), lz4]
            .map(|stream| [stream, vec![65, 0, 0, 0]].concat());
        for payload in followed.into_iter().chain([gzip.finish().unwrap()]) {
            assert_eq!(
                extract_payload(bz_image(&payload, 0, payload.len().try_into().unwrap())).unwrap(),
                plain
            );
        }
        assert_eq!(release(plain).unwrap(), "6.12.1+deb12-cloud");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_header_leads_outside_its_file(payload: Vec<u8>, offset in 0..120u32, length in 0..120u32) {
            let fits = (offset + length) as usize <= payload.len() && length > 4;
            prop_assert!(extract_payload(bz_image(&payload, offset, length)).is_err() || fits);
        }
    }
}
