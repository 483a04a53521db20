"""Step 2: fine-tune a language group's teacher, then cache its labels for every text and token of that group.

An interrupted run resumes from its last checkpoint or shard.
"""

import argparse
import json
import logging
import random

import numpy as np
import torch
from torch import nn
from transformers import AutoModel

from scripts.starter.corpus import (
    CACHE_DIRECTORY,
    LANGUAGE_GROUPS,
    get_set_group,
    list_shard_names,
    load_labelled_sets,
)
from scripts.starter.metrics import compute_metric, format_metrics
from scripts.starter.preprocess import (
    POSITION_BITS,
    SHARD_DIRECTORY,
    VOCABULARY_PATH,
    add_teacher_options,
    save_arrays,
    tokenize_for_teacher,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Emulated bfloat16 is several times slower than float32.
HAS_BFLOAT16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()  # noqa: SLF001
LABEL_DIRECTORY = CACHE_DIRECTORY / "labels"
EPOCH_COUNT, BATCH_SIZE, LEARNING_RATE, HEAD_LEARNING_RATE, WARMUP_FRACTION = 2, 128, 1.6e-5, 2e-4, 0.08
CHECKPOINT_INTERVAL_STEPS = 2000 if DEVICE == "cuda" else 50
ENGLISH_FRACTION_FOR_OTHER_LANGUAGES = 0.55  # Only English rows have labelled targets, and they transfer.
INFERENCE_BATCH_SUBWORDS = 49_152 if DEVICE == "cuda" else 2048
PADDING_ID, MAX_SPECIAL_ID = 1, 2
WORD_COMPONENT_COUNTS = (128, 96, 16)  # From the input embeddings, the middle layer and the last layer.

log = logging.getLogger("teacher")


def to_tensor(values):
    return torch.as_tensor(values).to(DEVICE, non_blocking=True)


def average_where(values, mask):
    """Average `values` of shape (batch, length, width) over the positions that `mask` selects."""
    return (values.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def split_by_length(offsets):
    """Return batches of indexes of texts with similar lengths, which need little padding."""
    lengths = np.diff(offsets)
    order, batches, start = np.argsort(-lengths, kind="stable"), [], 0
    while start < len(order):
        batches.append(order[start : start + max(INFERENCE_BATCH_SUBWORDS // lengths[order[start]], 1)])
        start += len(batches[-1])
    return batches


def pad_batch(ids, offsets, text_indexes):
    """Return the padded subword ids of some texts, each one's index in `ids`, and the mask of those that are real."""
    starts = offsets[text_indexes]
    lengths = offsets[text_indexes + 1] - starts
    steps = torch.arange(int(lengths.max()), device=DEVICE)
    indexes = (to_tensor(starts)[:, None] + steps).clamp(max=len(ids) - 1)
    mask = steps < to_tensor(lengths)[:, None]
    return torch.where(mask, ids[indexes], PADDING_ID), indexes, mask


class Teacher(nn.Module):
    """A transformer with two linear heads: the sentiment of the text, and the sentiment toward each subword."""

    def __init__(self, model_name):
        super().__init__()
        self.model_name = model_name
        self.encoder = AutoModel.from_pretrained(model_name, add_pooling_layer=False, dtype=torch.float32)
        self.encoder.embeddings.word_embeddings.requires_grad_(False)
        self.heads = nn.Linear(self.encoder.config.hidden_size, 6)

    def forward(self, ids, mask):
        """Return the text logits (batch, 3) and the subword logits (batch, length, 3)."""
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.training and HAS_BFLOAT16):
            states = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        logits = self.heads(states.float()).nan_to_num()
        return average_where(logits[..., :3], mask), logits[..., 3:]


class LabelledRows:
    """Rows of `load_labelled_sets` as subwords, with the first and last subword of each row's target."""

    def __init__(self, rows, model_name, max_length):
        ids, self.offsets, end_positions = tokenize_for_teacher([row[0] for row in rows], model_name, max_length)
        spans = np.array([row[1:3] for row in rows])
        positions = spans + (np.arange(len(rows)) << POSITION_BITS)[:, None]
        first = np.searchsorted(end_positions, positions[:, 0], "right")
        last = np.maximum(np.searchsorted(end_positions, positions[:, 1], "left"), first)
        self.ids, self.has_target = to_tensor(ids).long(), to_tensor(spans[:, 0] >= 0)
        self.first_subwords, self.last_subwords = to_tensor(first), to_tensor(last)

    def compute_logits(self, teacher, row_indexes):
        """Return the token head's mean over the target for rows that have one, and else the text head's logits."""
        ids, indexes, mask = pad_batch(self.ids, self.offsets, row_indexes)
        text_logits, subword_logits = teacher(ids, mask)
        rows = to_tensor(row_indexes)[:, None]
        is_in_target = mask & (indexes >= self.first_subwords[rows]) & (indexes <= self.last_subwords[rows])
        return torch.where(self.has_target[rows], average_where(subword_logits, is_in_target), text_logits)


def build_training_batches(lengths, rng):
    """Return all epochs' batches. Sorting within groups of four batches saves padding and keeps the sources mixed."""
    batches = []
    for _ in range(EPOCH_COUNT):
        order = np.array(rng.sample(range(len(lengths)), len(lengths)))
        groups = np.array_split(order, max(len(order) // (4 * BATCH_SIZE), 1))
        epoch = [batch for group in groups for batch in np.array_split(group[lengths[group].argsort(stable=True)], 4)]
        batches += rng.sample(epoch, len(epoch))
    return batches


def fine_tune_teacher(teacher, group):
    rng = random.Random(0)
    rows = load_labelled_sets()["train"]
    if group == "en":
        rows = [row for row in rows if row[5] == "en"]
    else:
        rows = [row for row in rows if row[5] != "en" or rng.random() < ENGLISH_FRACTION_FOR_OTHER_LANGUAGES]
    labelled = LabelledRows(rows, teacher.model_name, max_length=144)
    classes, weights = to_tensor([row[3] for row in rows]), to_tensor([float(row[4]) for row in rows])
    batches = build_training_batches(np.diff(labelled.offsets), rng)
    parameter_groups = [
        {"params": [parameter for parameter in teacher.encoder.parameters() if parameter.requires_grad]},
        {"params": teacher.heads.parameters()},
    ]
    optimizer = torch.optim.AdamW(parameter_groups, weight_decay=0.01, betas=(0.9, 0.98), eps=1e-6, fused=True)
    checkpoint_path, first_step = CACHE_DIRECTORY / f"teacher-{group}.pt", 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, map_location=DEVICE)
        teacher.load_state_dict(checkpoint["teacher"])
        first_step = checkpoint["step"]
    teacher.train()
    losses = []
    for step in range(first_step + 1, len(batches) + 1):
        progress = step / (len(batches) + 1)
        rate_factor = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
        for parameter_group, peak_rate in zip(optimizer.param_groups, (LEARNING_RATE, HEAD_LEARNING_RATE), strict=True):
            parameter_group["lr"] = peak_rate * rate_factor
        batch = to_tensor(batches[step - 1])
        logits = labelled.compute_logits(teacher, batches[step - 1])
        row_losses = nn.functional.cross_entropy(logits, classes[batch], reduction="none")
        loss = (row_losses * weights[batch]).sum() / weights[batch].sum()
        loss.backward()
        nn.utils.clip_grad_norm_(teacher.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
        if step % 250 == 0:
            log.info("%s: step %d of %d, loss %.3f", group, step, len(batches), torch.stack(losses[-250:]).mean())
        if step % CHECKPOINT_INTERVAL_STEPS == 0 or step == len(batches):
            # Without the optimizer's moments, which would triple the file and recover within a few steps.
            torch.save({"teacher": teacher.state_dict(), "step": step}, checkpoint_path.with_suffix(".partial"))
            checkpoint_path.with_suffix(".partial").replace(checkpoint_path)


def evaluate_teacher(teacher, group):
    metrics = {}
    for name, rows in load_labelled_sets()["tests"].items():
        if get_set_group(name) != group:
            continue
        labelled = LabelledRows(rows, teacher.model_name, max_length=384)
        logits = np.zeros((len(rows), 3), np.float32)
        for batch in split_by_length(labelled.offsets):
            logits[batch] = labelled.compute_logits(teacher, batch).cpu().numpy()
        metrics[name] = compute_metric(name, [row[3] for row in rows], logits)
    log.info("%s: %s", group, format_metrics(metrics))


def compute_word_features(teacher):
    """Return the principal components of the teacher's states for each word of the vocabulary, read by itself."""
    words = json.loads(VOCABULARY_PATH.read_text())["words"]
    all_ids, offsets, _ = tokenize_for_teacher(words, teacher.model_name, max_length=16)
    all_ids, encoder = to_tensor(all_ids).long(), teacher.encoder
    layer_states = torch.zeros(len(WORD_COMPONENT_COUNTS), len(words), encoder.config.hidden_size, device=DEVICE)
    for batch in split_by_length(offsets):
        ids, _, mask = pad_batch(all_ids, offsets, batch)
        hidden = encoder(input_ids=ids, attention_mask=mask, output_hidden_states=True).hidden_states
        for layer, states in enumerate([encoder.embeddings.word_embeddings(ids), hidden[len(hidden) // 2], hidden[-1]]):
            layer_states[layer, to_tensor(batch)] = average_where(states, ids > MAX_SPECIAL_ID)
    components = []
    for states, component_count in zip(layer_states.nan_to_num(), WORD_COMPONENT_COUNTS, strict=True):
        standardized = (states - states.mean(0)) / (states.std(0) + 1e-6)
        eigenvectors = torch.linalg.eigh((standardized.T @ standardized).double()).eigenvectors
        projected = standardized @ eigenvectors[:, -component_count:].float()
        scale = projected.std(0).sqrt() + 1e-4  # Half-way whitening.
        components.append(projected / scale / scale.mean())
    return torch.cat(components, 1).half().cpu().numpy()


def label_shard(teacher, name):
    """Cache the class probabilities of a shard's texts, and of the student's tokens in them."""
    with np.load(SHARD_DIRECTORY / f"{name}.npz") as shard:
        all_ids, offsets = to_tensor(shard["subword_ids"]).long(), shard["subword_offsets"]
        subword_indexes = to_tensor(shard["subword_indexes"]).long()
    text_logits = torch.zeros(len(offsets) - 1, 3, device=DEVICE)
    subword_logits = torch.zeros(len(all_ids) + 1, 3, device=DEVICE)  # Padding is written to the last row.
    for batch in split_by_length(offsets):
        ids, indexes, mask = pad_batch(all_ids, offsets, batch)
        text_logits[to_tensor(batch)], subword_logits[torch.where(mask, indexes, len(all_ids))] = teacher(ids, mask)
    save_arrays(
        LABEL_DIRECTORY / f"{name}.npz",
        texts=text_logits.softmax(1).half().cpu().numpy(),
        tokens=subword_logits[subword_indexes].softmax(1).half().cpu().numpy(),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=LANGUAGE_GROUPS)
    add_teacher_options(parser)
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a new plan for every batch shape.
    LABEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    teacher = Teacher(getattr(options, options.group)).to(DEVICE)
    fine_tune_teacher(teacher, options.group)
    teacher.eval().encoder.to(torch.float16 if DEVICE == "cuda" else torch.float32)
    torch.set_grad_enabled(False)
    evaluate_teacher(teacher, options.group)
    if not (path := CACHE_DIRECTORY / f"word-features-{options.group}.npz").exists():
        save_arrays(path, features=compute_word_features(teacher))
    for name in list_shard_names(options.group):
        if not (LABEL_DIRECTORY / f"{name}.npz").exists():
            label_shard(teacher, name)
            log.info("labelled %s", name)


if __name__ == "__main__":
    main()
