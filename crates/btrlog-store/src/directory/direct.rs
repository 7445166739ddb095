//! Writing a large file past the page cache, a piece at a time.
//!
//! Through the cache, a segment costs more CPU time than replicating it did, and its sync floods the disk all at once.
//! A journal on the same disk then waits for all of it; here it waits for one piece.

use std::fs::File;
use std::io::{self, Write};

use bytes::Bytes;
use rustix::fs::OFlags;

const BLOCK_SIZE: usize = 4096;
const PIECE_SIZE: usize = 256 << 10;

/// False if the file system has no direct I/O.
pub(super) fn enable(file: &File) -> bool {
    rustix::fs::fcntl_setfl(file, OFlags::DIRECT).is_ok()
}

/// `size` is that of `body`.
pub(super) fn write(mut file: &File, body: &[Bytes], size: usize) -> io::Result<()> {
    // This only keeps the file in one extent, so it may fail. If the disk is full, the write says so.
    let _ = rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, size as u64);
    let mut memory = vec![0; PIECE_SIZE + BLOCK_SIZE];
    let start = memory.as_ptr().addr().wrapping_neg() % BLOCK_SIZE;
    let (piece, mut filled) = (&mut memory[start..start + PIECE_SIZE], 0);
    for mut part in body.iter().map(|part| &part[..]) {
        while let Some(bytes) = part.split_off(..part.len().min(PIECE_SIZE - filled)).filter(|it| !it.is_empty()) {
            piece[filled..filled + bytes.len()].copy_from_slice(bytes);
            filled = (filled + bytes.len()) % PIECE_SIZE;
            if filled == 0 {
                write_piece(file, piece)?;
                // Otherwise the pieces gather in the drive's cache, and the journal's next sync has to empty that.
                file.sync_data()?;
            }
        }
    }
    let (blocks, rest) = piece[..filled].split_at(filled - filled % BLOCK_SIZE);
    write_piece(file, blocks)?;
    rustix::fs::fcntl_setfl(file, OFlags::empty())?;
    file.write_all(rest)
}

/// Goes on through the cache if the file system wants a larger alignment.
fn write_piece(mut file: &File, mut piece: &[u8]) -> io::Result<()> {
    while !piece.is_empty() {
        match file.write(piece) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => piece = &piece[written..],
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                rustix::fs::fcntl_setfl(file, OFlags::empty())?;
                return file.write_all(piece);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_any_size_arrive_whole() {
        let directory = tempfile::tempdir().unwrap();
        for size in [2 * PIECE_SIZE, 2 * PIECE_SIZE + 1, 3 * PIECE_SIZE - 1, PIECE_SIZE + BLOCK_SIZE] {
            let content: Bytes = (0..size).map(|at| (at % 251) as u8).collect();
            let cuts = [0, 28, 28, 70_000, PIECE_SIZE + 5, size];
            let body: Vec<_> = cuts.windows(2).map(|cut| content.slice(cut[0]..cut[1])).collect();
            let path = directory.path().join(size.to_string());
            let file = File::create(&path).unwrap();
            enable(&file);
            write(&file, &body, size).unwrap();
            assert!(std::fs::read(&path).unwrap() == content, "{size} bytes");
        }
    }
}
