//! The workspace's chores. `cargo xtask --help` lists them.

mod bench;
mod bundle;
mod lint;
mod models;
mod package;
mod ptx;
mod scale;
mod stand_in;
mod test;
mod tools;
mod workspace;

use anyhow::Result;

use crate::{flags::XtaskCmd, workspace::Workspace};

mod flags {
    use std::path::PathBuf;

    xflags::xflags! {
        cmd xtask {
            /// Run every test but those of models and scale. Needs only Rust and a C++ compiler.
            cmd test {}
            /// Run only the kernels' tests, on the stand-in driver under sanitizers.
            cmd kernels {}
            /// Build the stand-in driver, and print the folder to put in LD_LIBRARY_PATH.
            cmd stand-in {}
            /// Run the property tests with more cases or another seed.
            cmd proptest {
                /// A package or its folder, such as `pool-alloc`. The default is all.
                optional package: String
                /// Cases for each property. The default is 10000.
                optional --cases cases: u32
                /// The default is taken from the clock, and printed.
                optional --seed seed: u64
            }
            /// Run the runtime's random simulation on many seeds, optimised.
            cmd simulate {
                /// How many seeds. The default is 100000.
                optional --seeds seeds: u32
                /// The first seed. The default is 1.
                optional --from from: u64
            }
            /// Test the example engine, then download real models and compare it with transformers.
            cmd models {
                /// Another folder in the form of examples/engine/references.
                optional --references folder: PathBuf
                /// Leave out the MoE model, which is a download of 2.7 GB.
                optional --dense
            }
            /// Check the formatting.
            cmd fmt {}
            /// Run clippy on all targets, with warnings denied.
            cmd clippy {}
            /// Build the documentation, with warnings denied.
            cmd doc {}
            /// Build each library crate alone, without its default features.
            cmd alone {}
            /// Compile the kernels to the PTX that is checked in.
            cmd ptx {
                /// Write nothing, and fail if the PTX is stale.
                optional --check
            }
            /// Run ruff and mypy on all Python.
            cmd python {}
            /// Test and lint the ZMQ publisher and the fleet and MPI examples. Installs Open MPI.
            cmd scale {}
            /// Run fmt, clippy, doc, alone, ptx --check and python.
            cmd lint {}
            /// Run test, lint, scale and models --dense.
            cmd ci {}
            /// Package each published crate, and install and use the packages outside the checkout.
            cmd package {}
            /// Time the libraries and the command, on small and large inputs.
            cmd bench {
                /// Only one of `libraries`, `command` and `peers`.
                optional part: String
                /// A trace for the modes and the peers, in blocks of 512 tokens.
                optional --trace trace: PathBuf
                /// The folder of the programs that time the peers. It adds the ratios to them.
                optional --peers peers: PathBuf
                /// The Python that has SGLang.
                optional --python python: PathBuf
                /// The Python that has Dynamo's simulator, if that is another.
                optional --simulator-python simulator_python: PathBuf
            }
            /// Make a folder that tests and times the kernels on a GPU machine without cargo.
            cmd gpu-bundle {}
        }
    }
}

fn main() -> Result<()> {
    let task = flags::Xtask::from_env_or_exit().subcommand;
    let workspace = &Workspace::discover()?;
    match task {
        XtaskCmd::Test(_) => test::all(workspace),
        XtaskCmd::Kernels(_) => test::kernels_alone(workspace),
        XtaskCmd::StandIn(_) => stand_in::build(workspace, &stand_in::PLAIN)
            .map(|folder| println!("{}", folder.display())),
        XtaskCmd::GpuBundle(_) => bundle::make(workspace),
        XtaskCmd::Proptest(args) => {
            test::properties(workspace, args.package.as_deref(), args.cases, args.seed)
        }
        XtaskCmd::Simulate(args) => test::simulation(workspace, args.seeds, args.from),
        XtaskCmd::Models(args) => models::check(workspace, args.references.as_deref(), args.dense),
        XtaskCmd::Package(_) => package::check(workspace),
        XtaskCmd::Bench(args) => bench::run(workspace, &args),
        XtaskCmd::Fmt(_) => lint::fmt(workspace),
        XtaskCmd::Clippy(_) => lint::clippy(workspace),
        XtaskCmd::Doc(_) => lint::doc(workspace),
        XtaskCmd::Alone(_) => lint::alone(workspace),
        XtaskCmd::Ptx(args) if args.check => ptx::check(workspace),
        XtaskCmd::Ptx(_) => ptx::write(workspace),
        XtaskCmd::Python(_) => lint::python(workspace),
        XtaskCmd::Scale(_) => scale::check(workspace),
        XtaskCmd::Lint(_) => lint::all(workspace),
        XtaskCmd::Ci(_) => test::all(workspace)
            .and_then(|()| lint::all(workspace))
            .and_then(|()| scale::check(workspace))
            .and_then(|()| models::check(workspace, None, true)),
    }
}
