from typing import ClassVar, Literal

from pcode.parameters.declare import (
    Count,
    FilePath,
    FilePaths,
    Group,
    Integer,
    Natural,
    Naturals,
    Positive,
    Text,
    flag,
    part_flag,
)


def _names_folder(settings: "OutputFlags") -> bool:
    if settings.out or settings.checkpoint_dir:
        return False
    return settings.checkpoint_index is not None or settings.resume is None


def _times(settings: "LoggingFlags") -> bool:
    return not settings.train_fast  # type: ignore[attr-defined]


class GeneralFlags(Group):
    """General"""

    config: FilePath | None = flag(None, "A YAML file with flags as keys. The command line overrides it.", "output")
    plugin: FilePaths = flag((), "A Python file that registers your own parts. May be repeated.", "launch")
    method: Text | None = flag(None, "The label in tables and legends. Unset: the optimizer.", "output")
    dry_run: bool = flag(False, "Check what needs no data, print the settings, and write nothing.", "output")
    published: bool = flag(
        False,
        "Read the flags as the code of ChocoSGD, DoCoM and FSPDA does. --n_mpi_process sets it.",
        "report",
        lambda s: s.published,
    )


class OutputFlags(Group):
    """Run folder and checkpoints"""

    out: FilePath | None = flag(None, "The run folder.", "output")
    checkpoint_dir: FilePath | None = flag(None, "The run folder, if --out is unset.", "output", lambda s: not s.out)
    checkpoint: FilePath = flag(
        "./data/checkpoint",
        "Without --out, the folder is CHECKPOINT/DATA/ARCH/EXPERIMENT/TIMESTAMP.",
        "output",
        _names_folder,
        aliases=("-c",),
    )
    experiment: Text | None = flag(None, "An optional level of the path under --checkpoint.", "output", _names_folder)
    timestamp: Text | None = flag(
        None,
        "The last level of the path under --checkpoint. Unset: the time and the optimizer.",
        "output",
        _names_folder,
    )
    checkpoint_every: Count | None = flag(None, "Steps between checkpoints. Unset: every 5 minutes.", "output")
    keep_checkpoint: bool = flag(True, "Keep the last checkpoint of a finished run.", "output")
    resume: FilePath | None = flag(None, "Go on with the run in this folder, with its settings.", "output")
    checkpoint_index: Natural | None = flag(
        None, "Resume from the checkpoint kept for this epoch, into a new folder.", "output", lambda s: s.resume
    )
    save_all_models: bool = flag(False, "Keep a checkpoint of every epoch.", "output")
    save_some_models: Naturals | None = flag(None, "Keep the checkpoints of these epochs.", "output")
    save_epoch_models: bool = flag(False, "Save the nodes' models after each epoch, in MODEL_DIR/epoch_N.", "output")
    save_model: bool = flag(False, "Save each node's final model in --model_dir.", "output")
    load_model: bool = flag(False, "Start each node from its model in --model_dir.")
    model_dir: FilePath | None = flag(
        None,
        "Holds local_model_NODE.pth. If it is unset or loaded from, models are saved in the run folder's models/.",
        "output",
        lambda s: s.save_model or s.load_model or s.save_epoch_models or s.evaluate,
    )
    inference_dir: FilePath | None = flag(
        None, "Where --evaluate writes predictions. Unset: the run folder.", "output", lambda s: s.evaluate
    )


class LoggingFlags(Group):
    """Logging"""

    summary_freq: Count = flag(100, "Steps between lines of log.txt.", "output")
    clean_output: bool = flag(True, "False also prints each node's scores at each evaluation.", "output")
    log_steps: bool = flag(False, "Write each node's running means at every step to steps/.", "output")
    track_time: bool = flag(False, "Log the time in gradients, communication and the rest.", "report", _times)
    track_detailed_time: bool = flag(False, "Log the time in six finer phases.", "report", _times)
    display_tracked_time: bool = flag(False, "Print the tracked times every --summary_freq steps.", "output", _times)
    tensorboard: bool = flag(False, "Also log to TensorBoard, in the run folder.", "output")
    wandb: bool = flag(False, "Also log to Weights & Biases.", "output")
    project: Text = flag("distributed_adam_type_algorithm", "The wandb project.", "output", lambda s: s.wandb)


class LaunchFlags(Group):
    """Processes and devices"""

    switches: ClassVar[tuple[str, ...]] = ()  # the machine decides, and one command should run on any

    processes: Count | None = flag(
        None, "Processes to start. Unset: the launcher's; one a node if --hostfile names other hosts; else 1.", "launch"
    )
    threads: Count | None = flag(None, "Cores of each process. Unset: its share of those available.", "launch")
    threads_per_node: Count = flag(1, "Cores that torch uses on one node. More than 1 may change the last bits.")
    batch_nodes: bool | None = flag(
        None,
        "Take all nodes' gradients in one pass of the module. False keeps every bit on any number of processes. "
        "Unset: where that is faster.",
    )
    backend: Literal["mpi", "gloo", "nccl"] = part_flag("mpi", "What carries messages between processes.", "launch")
    hostfile: FilePath | None = part_flag(None, "A file of lines 'HOST slots=COUNT'.", "launch")
    mpirun_path: FilePath | None = part_flag(None, "The MPI launcher. Unset: that on the PATH.", "launch")
    mpi_path: FilePath | None = part_flag(None, "Where MPI is installed, on every host.", "launch")
    mpi_env: Text | None = part_flag(None, "NAME=value, set in every process.", "launch")
    python_path: FilePath | None = part_flag(None, "The Python of the processes. Unset: this one.", "launch")
    work_dir: FilePath | None = part_flag(None, "The folder that the processes start in.", "launch")
    timeout: Positive = part_flag(1800.0, "Seconds that a rank waits for another before it ends the job.", "launch")
    max_restarts: Natural = part_flag(0, "How often a job that fails is resumed by itself.", "launch")
    remote_exec: bool = flag(False, "Detach the run from this terminal; it logs to its folder.", "launch")
    on_cuda: bool = flag(
        True, "Use GPUs if there are any. Unless you set it, a tiny problem stays on the CPU.", "launch"
    )
    world: Naturals | None = part_flag(None, "GPU numbers, --n_sub_process for each node in turn.", "launch")
    tf32: bool = part_flag(False, "Let a GPU round the factors of float32 products to 10 bits, which is quicker.")
    comm_device: Literal["cuda", "cpu"] = part_flag("cuda", "cpu moves messages through host memory.", "launch")
    use_ipc: bool = part_flag(False, "Hand GPU memory to MPI directly, which needs a CUDA-aware MPI.", "launch")


class InertFlags(Group):
    """Accepted without effect in published commands"""

    switches: ClassVar[tuple[str, ...]] = ("published",)

    avg_model: bool = flag(False, "See --eval_avg.", "inert")
    evaluate_avg: bool = flag(False, "See --eval_avg.", "inert")
    clean_python: bool = flag(False, "pcode never ends a process that it did not start.", "inert")
    epochs_ran: Integer | None = flag(None, "A checkpoint knows its own epoch.", "inert")
    local_rank: Text | None = flag(
        None, "The rank is read from the launcher.", "inert", aliases=("local-rank",), switches=()
    )
    pin_memory: bool = flag(True, "pcode decides by itself when to pin memory.", "inert")
    user: Text = flag("lin", "Nothing is filed by user.", "inert")
