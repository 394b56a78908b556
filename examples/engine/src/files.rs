//! Finds a model's files in a local folder, or downloads them from the Hugging Face hub.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytes;
use hf_hub::{
    HFClientSync, HFError, HFRepositorySync, RepoTypeModel,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::de::DeserializeOwned;

/// Where a model's files are.
#[derive(Debug, Clone)]
pub struct Files {
    name: String,
    /// `None` for a local folder.
    hub: Option<HFRepositorySync<RepoTypeModel>>,
    revision: Option<String>,
}

impl Files {
    /// `name` is a folder if there is one, and otherwise `owner/model` on the hub.
    pub fn new(name: &str, revision: Option<&str>) -> Result<Self> {
        let hub = if Path::new(name).is_dir() {
            ensure!(revision.is_none(), "{name} is a folder, so it has no revisions");
            None
        } else {
            let (owner, model) = hf_hub::split_id(name);
            let is_id = !model.contains('/') && !name.starts_with(['.', '/', '~']);
            ensure!(is_id && !name.is_empty(), "there is no model folder at `{name}`");
            Some(HFClientSync::new()?.model(owner, model))
        };
        Ok(Self { name: name.into(), hub, revision: revision.map(Into::into) })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The path of a file that a model may lack.
    pub(crate) fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let Some(hub) = &self.hub else {
            return Ok(Some(Path::new(&self.name).join(file)).filter(|path| path.exists()));
        };
        let download = hub.download_file().filename(file).maybe_revision(self.revision.clone());
        match download.progress(Bar::new(file)?).send() {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            // The hub answers alike for a model that is private and one that does not exist.
            Err(HFError::RepoNotFound { .. } | HFError::AuthRequired { .. }) => {
                bail!(
                    "{} is neither a folder nor a model on the hub, unless it needs HF_TOKEN",
                    self.name
                )
            }
            Err(error) => Err(error).with_context(|| {
                format!("{} is not a folder, and the hub did not supply its {file}", self.name)
            }),
        }
    }

    pub(crate) fn require(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| format!("{} has no {file}", self.name))
    }
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || -> Result<T> {
        let text = io::read_to_string(DecodeReaderBytes::new(File::open(path)?))?;
        let mut json = serde_json::Deserializer::from_str(&text);
        let value = serde_path_to_error::deserialize(&mut json)?;
        json.end()?;
        Ok(value)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Shows one file's download, if standard error is a terminal.
struct Bar(ProgressBar);

impl Bar {
    fn new(file: &str) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {eta}")?;
        let bar = ProgressBar::no_length().with_style(style).with_message(file.to_owned());
        Ok(Self(bar.with_finish(ProgressFinish::AndClear)))
    }
}

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => {
                files.iter().for_each(|file| self.0.set_position(file.bytes_completed));
            }
            DownloadEvent::AggregateProgress { bytes_completed, .. } => {
                self.0.set_position(*bytes_completed);
            }
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
