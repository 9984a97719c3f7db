"""verl's `trainer` section, as the top level of a job."""

from pydantic import PositiveInt

from ...util.trees import as_list
from ..common_keys import count_whole_batches, set_checkpoints, set_output, set_trackers
from ..draft import JobDraft


def import_trainer(draft: JobDraft) -> None:
    settings = draft.settings
    draft.carry("batch_size", "data.train_batch_size", PositiveInt)
    if not settings.peek("trainer.use_v1", bool):
        same = [None, settings.read("data.train_batch_size")]
        settings.require(
            "data.gen_batch_size", same, "Without use_v1, it is the batch of a step. Leave it out."
        )
    draft.carry("steps", "trainer.total_training_steps", PositiveInt | None)
    draft.carry("epochs", "trainer.total_epochs", PositiveInt)
    count_whole_batches(draft)
    draft.set("seed", settings.read("data.seed", int | None) or 0, "data.seed")
    if settings.read("trainer.test_freq", int) > 0:
        draft.carry("eval_every", "trainer.test_freq", int)
    every_steps = settings.read("trainer.save_freq", int)
    set_checkpoints(draft, every_steps, "trainer.save_freq", "trainer.max_actor_ckpt_to_keep")

    project = str(settings.read("trainer.project_name"))
    experiment = str(settings.read("trainer.experiment_name"))
    options = {
        "wandb": {"project": project, "name": experiment},
        "tensorboard": {},
        "mlflow": {"experiment": project},
    }
    set_trackers(draft, as_list(settings.read("trainer.logger", str | list[str])), options, "trainer.logger")
    folder = settings.read("trainer.default_local_dir", str)
    if folder:
        set_output(draft, folder, "trainer.default_local_dir")
    draft.carry("cluster.nodes", "trainer.nnodes", PositiveInt)
    draft.carry("cluster.devices_per_node", "trainer.n_gpus_per_node", PositiveInt)
