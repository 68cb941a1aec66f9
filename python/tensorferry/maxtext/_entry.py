"""What the launcher knows of the module that it runs."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class EntryPoint:
    resumes: bool = False  # it goes on from the run's own steps, if there are any
    manager: Literal["pre-training", "fine-tuning"] | None = None  # the loop that gets tensorferry's manager
    is_tunix_trainer: bool = False
    has_reference: bool = False  # its first weights also serve as a frozen model
    has_teacher: bool = False
    subfolder: str = ""  # of checkpoint_dir, which holds the steps
    is_users: bool = False


PRE_TRAINING = EntryPoint(resumes=True, manager="pre-training")
OF_USER = EntryPoint(resumes=True, manager="pre-training", is_users=True)
KNOWN = {
    "maxtext.trainers.pre_train.train": PRE_TRAINING,
    "maxtext.trainers.pre_train.train_compile": EntryPoint(resumes=True),
    "maxtext.trainers.post_train.sft.train_sft_native": PRE_TRAINING,
    "maxtext.trainers.post_train.sft.train_sft": EntryPoint(
        resumes=True, manager="fine-tuning", is_tunix_trainer=True
    ),
    "maxtext.trainers.post_train.dpo.train_dpo": EntryPoint(
        resumes=True, is_tunix_trainer=True, has_reference=True
    ),
    "maxtext.trainers.post_train.distillation.train_distill": EntryPoint(
        resumes=True, is_tunix_trainer=True, has_teacher=True
    ),
    "maxtext.trainers.post_train.rl.train_rl": EntryPoint(
        resumes=True, is_tunix_trainer=True, has_reference=True, subfolder="actor"
    ),
    "maxtext.experimental.rl.grpo_trainer": EntryPoint(resumes=True, has_reference=True),
    "maxtext.utils.standalone_checkpointer": EntryPoint(resumes=True),
}

current = OF_USER


def of(module: str) -> EntryPoint:
    return KNOWN.get(module, EntryPoint()) if module.split(".")[0].lower() == "maxtext" else OF_USER
