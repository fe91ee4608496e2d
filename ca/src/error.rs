use std::io;
use std::path::{Path, PathBuf};

use crate::Rejection;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{} already exists, and a CA is never overwritten; choose another folder", .0.display())]
    Exists(PathBuf),
    #[error("{} holds no CA; create one with `causeway ca init`", .0.display())]
    NoCa(PathBuf),
    #[error("{what}: {problem}")]
    Invalid { what: String, problem: String },
    #[error("the {0} has expired")]
    Expired(&'static str),
    #[error(transparent)]
    Rejected(#[from] Rejection),
    #[error("cannot make the certificate: {0}")]
    Signing(#[from] rcgen::Error),
}

impl Error {
    pub(crate) fn file(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.into(), cause }
    }

    pub(crate) fn invalid(what: impl ToString, problem: impl ToString) -> Self {
        Self::Invalid { what: what.to_string(), problem: problem.to_string() }
    }
}
