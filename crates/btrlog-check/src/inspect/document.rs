//! Manifests, leases, the registry and identity files.

use std::fs;
use std::path::{Path, PathBuf};

use btrlog_proto::format::document::Document;
use btrlog_proto::format::link::Place;
use btrlog_proto::format::manifest::Manifest;
use btrlog_proto::{Epoch, ErrorKind, Result};

use super::source::{Source, unreadable};
use super::{Remarks, Salvaged, Sink, Subject, show_lsns};

/// This is far above the size of any document that btrlog writes.
const SIZE_MAX: u64 = 32 << 20;

/// A directory store keeps the document `m` as a folder `.m.doc`, in which `head-V` names the current `body-V`. Given
/// either path, this finds that body.
pub(super) fn current_body(path: &Path, remarks: &mut Remarks) -> Result<Option<PathBuf>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let folder = match name.starts_with('.') && name.ends_with(".doc") {
        true => path.into(),
        false if !path.exists() => path.with_file_name(format!(".{name}.doc")),
        false => return Ok(None),
    };
    if !folder.is_dir() {
        return Ok(None);
    }
    let versions = fs::read_dir(&folder).map_err(unreadable)?.filter_map(|entry| {
        let name = entry.ok()?.file_name().into_string().ok()?;
        let (role, version) = name.split_once('-').filter(|(role, _)| ["head", "body"].contains(role))?;
        let number = version.split_once('-')?.0.parse::<u64>().ok()?;
        let body = folder.join(format!("body-{version}"));
        body.exists().then_some((role == "head", number, body))
    });
    let Some((is_head, _, body)) = versions.max() else {
        return Err(ErrorKind::Corrupt.because("its folder has lost the body file; restore it from a backup"));
    };
    if !is_head {
        remarks.problem(format!("its folder has lost the head file or its body; this is {}", body.display()));
    }
    Ok(Some(body))
}

pub(super) fn recognise(source: &Source, remarks: &mut Remarks) -> Result<Option<Subject>> {
    let kind = source.start().strip_prefix(b"btrlog-").and_then(|rest| rest.split(|&byte| byte == b' ').next());
    Ok(Some(match kind {
        Some(b"manifest") => Subject::Manifest(read(source, "the manifest", remarks)?),
        Some(b"registry") => Subject::Registry(read(source, "the registry", remarks)?),
        Some(b"node") => Subject::Identity(read(source, "the identity file", remarks)?),
        Some(b"lease") => Subject::Lease(read(source, "the lease", remarks)?),
        _ => return Ok(None),
    }))
}

/// Reads a document. If it is damaged, that is noted as a problem, and the result is `None`.
pub(super) fn read<D: Document>(source: &Source, place: &str, remarks: &mut Remarks) -> Result<Option<D>> {
    if source.size > SIZE_MAX {
        remarks.problem(format!("{place} is damaged: it has {} bytes, which no document does", source.size));
        return Ok(None);
    }
    match D::decode(place, &source.read_prefix(source.size as usize)?) {
        Err(error) if error.kind == ErrorKind::Corrupt => {
            remarks.problem(error.message);
            Ok(None)
        }
        document => document.map(Some),
    }
}

/// A chain's newest records are in no other place.
pub(super) fn inline_records(manifest: &Manifest, sink: Sink<'_>) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for (lsns, link) in manifest.placed_links() {
        let Place::Inline(bytes) = &link.place else {
            warnings.push(format!("records {} are left out: they are in the blob {}", show_lsns(&lsns), link.id));
            continue;
        };
        let mut batch = link.placed(manifest.log_id, lsns.start, bytes, "the manifest")?;
        while let Some((lsn, record)) = batch.next_record()? {
            if sink(Salvaged { lsn, epoch: Epoch(0), record, is_known_committed: None }).is_break() {
                return Ok(warnings);
            }
        }
    }
    Ok(warnings)
}
