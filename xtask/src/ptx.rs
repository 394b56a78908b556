//! Compiles each `.cu` file to the PTX beside it, so that building needs no CUDA toolkit.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    fs,
    path::{Path, PathBuf},
    process::Command,
    ptr,
};

use anyhow::{Context, Result, ensure};
use libloading::Library;

use crate::{
    tools::{self, Run},
    workspace::{KERNELS, Workspace},
};

/// A later NVRTC writes a PTX version that early CUDA 12 drivers refuse.
const NVRTC_VERSION: (c_int, c_int) = (12, 0);
const WHEELS: &[&str] =
    &["--no-deps", "nvidia-cuda-nvrtc-cu12==12.0.140", "nvidia-cuda-nvcc-cu12==12.0.140"];

pub(crate) fn write(workspace: &Workspace) -> Result<()> {
    for (path, ptx) in compile_all(workspace)? {
        fs::write(&path, ptx).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

pub(crate) fn check(workspace: &Workspace) -> Result<()> {
    for (path, ptx) in compile_all(workspace)? {
        ensure!(
            fs::read_to_string(&path).is_ok_and(|checked_in| checked_in == ptx),
            "{} does not match its source; run `cargo xtask ptx`",
            path.display()
        );
    }
    Ok(())
}

/// Each PTX file's path and proper contents, which ptxas has accepted.
fn compile_all(workspace: &Workspace) -> Result<Vec<(PathBuf, String)>> {
    let toolkit = tools::wheels(workspace, "cuda", WHEELS)?;
    let scratch = toolkit.join("kernel.ptx");
    let mut compiled = Vec::new();
    for source in workspace.sources(KERNELS, "cu")? {
        let ptx = compile(&toolkit.join("nvidia/cuda_nvrtc/lib"), &source)
            .with_context(|| format!("cannot compile {}", source.display()))?;
        fs::write(&scratch, &ptx)?;
        for architecture in ["-arch=sm_80", "-arch=sm_90"] {
            Command::new(toolkit.join("nvidia/cuda_nvcc/bin/ptxas"))
                .args([architecture, "--warn-on-spills", "--warning-as-error", "-o"])
                .args([&scratch.with_extension("cubin"), &scratch])
                .run()?;
        }
        compiled.push((source.with_extension("ptx"), ptx));
    }
    Ok(compiled)
}

type Program = *mut c_void;
type Texts = *const *const c_char;
type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
type Create =
    unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
type TextSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Text = unsafe extern "C" fn(Program, *mut u8) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;

/// Calls NVRTC by its path: a search by name could find a toolkit of another version.
#[expect(unsafe_code, reason = "NVRTC is a C library")]
fn compile(libraries: &Path, source: &Path) -> Result<String> {
    let code = CString::new(fs::read(source)?)?;
    let name = CString::new(source.file_name().unwrap_or_default().as_encoded_bytes())?;
    let include = CString::new(format!("--include-path={}", source.with_file_name("").display()))?;
    let options = [c"--gpu-architecture=compute_80", c"--std=c++17", &include].map(CStr::as_ptr);
    // SAFETY: the signatures are those of nvrtc.h, every string outlives its call, and each
    // buffer has the size that NVRTC asked for.
    unsafe {
        // NVRTC opens this one by name, which works only if it is loaded already.
        let _builtins = Library::new(libraries.join("libnvrtc-builtins.so.12.0"))?;
        let nvrtc = Library::new(libraries.join("libnvrtc.so.12"))?;
        let mut version = (0, 0);
        nvrtc.get::<Version>("nvrtcVersion")?(&mut version.0, &mut version.1);
        ensure!(version == NVRTC_VERSION, "NVRTC is {version:?}, not {NVRTC_VERSION:?}");

        let (mut program, none) = (ptr::null_mut(), ptr::null());
        let create = nvrtc.get::<Create>("nvrtcCreateProgram")?;
        let status = create(&mut program, code.as_ptr(), name.as_ptr(), 0, none, none);
        ensure!(status == 0, "nvrtcCreateProgram returned {status}");
        let text = |getter: &str| -> Result<String> {
            let mut size = 0;
            nvrtc.get::<TextSize>(format!("{getter}Size"))?(program, &mut size);
            let mut bytes = vec![0; size + 1];
            nvrtc.get::<Text>(getter)?(program, bytes.as_mut_ptr());
            Ok(CStr::from_bytes_until_nul(&bytes)?.to_str()?.to_owned())
        };
        let compile = nvrtc.get::<Compile>("nvrtcCompileProgram")?;
        let status = compile(program, options.len() as c_int, options.as_ptr());
        let (log, ptx) = (text("nvrtcGetProgramLog")?, text("nvrtcGetPTX")?);
        nvrtc.get::<Destroy>("nvrtcDestroyProgram")?(&mut program);
        // Anything in the log is at least a warning.
        ensure!(status == 0 && log.trim().is_empty(), "NVRTC returned {status}:\n{log}");
        Ok(ptx)
    }
}
