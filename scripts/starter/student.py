"""Step 3: distil the cached labels into a bidirectional GRU over the product's tokens, and save it quantized."""

import argparse
import json
import logging
import time

import numpy as np
import torch
from torch import nn

from moodwire.text.scanner import tokenize_texts
from scripts.starter.corpus import CACHE_DIRECTORY, LANGUAGE_GROUPS, load_labelled_sets
from scripts.starter.identity import load_identity_words
from scripts.starter.metrics import compute_metric, format_metrics
from scripts.starter.preprocess import POSITION_BITS, SHARD_DIRECTORY, VOCABULARY_PATH, tokenize_for_student
from scripts.starter.teacher import DEVICE, LABEL_DIRECTORY, average_where, to_tensor

MAX_TOKENS, MAX_BATCH_TEXTS, MAX_BATCH_TOKENS = 140, 2048, 65_536
LEARNING_RATES = (4e-3, 6e-3)  # Of the shared layers, and of the words' residuals.
TOKEN_DROPOUT = 0.02  # Trains the row that all unknown tokens share.
TOKEN_LOSS_WEIGHT = 0.7
# Function words and punctuation are never a subject, and a labelled target is where the teacher is reliable.
FUNCTION_WORD_COUNT, FUNCTION_WORD_WEIGHT, TARGET_WEIGHT = 150, 0.2, 20
EMBEDDING_LEVELS = 31  # Six bits for each value keep the compressed artifact under 20 MB.

log = logging.getLogger("student")


class Vocabulary:
    """Maps token hashes to embedding rows. The last two rows are for unknown tokens and for all identity words."""

    def __init__(self):
        self.hashes = np.array(json.loads(VOCABULARY_PATH.read_text())["hashes"], np.uint64)
        self.unknown_row, self.identity_row = len(self.hashes), len(self.hashes) + 1
        self._sorted_hashes, self._rows = to_tensor(self.hashes.view(np.int64)).sort()
        self._identity_hashes = to_tensor(
            tokenize_texts(load_identity_words(), remove_markup=False).hashes.view(np.int64)
        )

    def find_rows(self, hashes):
        hashes = to_tensor(hashes.view(np.int64))
        indexes = torch.searchsorted(self._sorted_hashes, hashes).clamp(max=len(self.hashes) - 1)
        rows = torch.where(self._sorted_hashes[indexes] == hashes, self._rows[indexes], self.unknown_row)
        return torch.where(torch.isin(hashes, self._identity_hashes), self.identity_row, rows)


class TrainingSet:
    """Every shard that a teacher has labelled, as packed tensors."""

    def __init__(self, vocabulary):
        rows, lengths, is_target, text_targets, token_targets = [], [], [], [], []
        for path in sorted(LABEL_DIRECTORY.glob("*.npz")):
            with np.load(SHARD_DIRECTORY / path.name) as shard, np.load(path) as labels:
                rows.append(vocabulary.find_rows(shard["hashes"]).int())
                lengths.append(np.diff(shard["token_offsets"]))
                is_target.append(to_tensor(shard["is_target"]))
                text_targets.append(to_tensor(labels["texts"]))
                token_targets.append(to_tensor(labels["tokens"]))
        self.rows, self.lengths = torch.cat(rows), np.concatenate(lengths)
        self.text_targets, self.token_targets = torch.cat(text_targets), torch.cat(token_targets)
        self.starts = to_tensor(np.cumsum(self.lengths) - self.lengths)
        handle_row = vocabulary.find_rows(tokenize_texts(["@user"], remove_markup=False).hashes)
        is_function_word = (self.rows < FUNCTION_WORD_COUNT) & (self.rows != handle_row)
        weights = torch.where(is_function_word, FUNCTION_WORD_WEIGHT, 1)
        self.token_weights = torch.where(torch.cat(is_target), TARGET_WEIGHT, weights).half()

    def iter_batches(self, rng):
        """Yield (length, text indexes) for ever. A batch's texts have one length, so there is no padding."""
        indexes_by_length = {length: np.flatnonzero(self.lengths == length) for length in range(1, MAX_TOKENS + 1)}
        while True:
            batches = []
            for length, indexes in indexes_by_length.items():
                if len(indexes) > 8:
                    batch_count = -(-len(indexes) // min(MAX_BATCH_TEXTS, MAX_BATCH_TOKENS // length))
                    shuffled = to_tensor(rng.permutation(indexes))
                    batches += [(length, batch) for batch in shuffled.tensor_split(batch_count)]
            yield from (batches[index] for index in rng.permutation(len(batches)))


class Student(nn.Module):
    """A word's embedding is an MLP of the teachers' features for it, plus a free residual. Both fold into one table."""

    def __init__(self, embedding_size, hidden_size, layer_count):
        super().__init__()
        paths = [CACHE_DIRECTORY / f"word-features-{group}.npz" for group in LANGUAGE_GROUPS]
        features = np.hstack([np.load(path)["features"] for path in paths])
        self.word_features = to_tensor(np.pad(features, ((0, 2), (0, 0)))).float()
        self.projection = nn.Sequential(nn.Linear(features.shape[1], 384), nn.GELU(), nn.Linear(384, embedding_size))
        self.residual = nn.Parameter(torch.zeros(len(self.word_features), embedding_size))
        self.gru = nn.GRU(embedding_size, hidden_size, layer_count, bidirectional=True)
        self.text_head, self.token_head = nn.Linear(4 * hidden_size, 3), nn.Linear(2 * hidden_size, 3)

    def embed_rows(self, rows):
        return self.projection(self.word_features[rows]) + nn.functional.embedding(rows, self.residual)

    def forward(self, embeddings):
        """Map (length, batch, embedding_size) to text logits (batch, 3) and token logits (length, batch, 3)."""
        states = self.gru(embeddings)[0]
        return self.text_head(torch.cat([states.max(0).values, states.mean(0)], 1)), self.token_head(states)


def compute_divergence(logits, probabilities):
    return nn.functional.kl_div(logits.log_softmax(-1), probabilities.float(), reduction="none").sum(-1)


def train_student(student, vocabulary, duration_seconds):
    """The learning rate follows the clock, so that the run ends on schedule on any hardware."""
    training_set = TrainingSet(vocabulary)
    shared_parameters = [parameter for parameter in student.parameters() if parameter is not student.residual]
    parameter_groups = [
        {"params": shared_parameters, "weight_decay": 0.02},
        {"params": [student.residual], "weight_decay": 0.05, "eps": 3e-6},
    ]
    optimizer = torch.optim.AdamW(parameter_groups, betas=(0.9, 0.99), fused=True)
    start_time, text_count, losses = time.monotonic(), 0, []
    for step, (length, batch) in enumerate(training_set.iter_batches(np.random.default_rng(0)), 1):
        progress = (time.monotonic() - start_time) / duration_seconds
        if progress >= 1:
            break
        for parameter_group, peak_rate in zip(optimizer.param_groups, LEARNING_RATES, strict=True):
            parameter_group["lr"] = peak_rate * min(progress / 0.02 + 0.01, 1, (1 - progress) / 0.7)
        indexes = training_set.starts[batch] + torch.arange(length, device=DEVICE)[:, None]
        is_dropped = torch.rand(indexes.shape, device=DEVICE) < TOKEN_DROPOUT
        rows = torch.where(is_dropped, vocabulary.unknown_row, training_set.rows[indexes]).long()
        text_logits, token_logits = student(student.embed_rows(rows))
        text_loss = compute_divergence(text_logits, training_set.text_targets[batch]).mean()
        token_losses = compute_divergence(token_logits, training_set.token_targets[indexes])
        (text_loss + TOKEN_LOSS_WEIGHT * (token_losses * training_set.token_weights[indexes]).mean()).backward()
        nn.utils.clip_grad_norm_(student.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        text_count += len(batch)
        losses.append(text_loss.detach())
        if step % 5000 == 0:
            epoch_count = text_count / len(training_set.lengths)
            log.info("step %d, epoch %.1f, text KL %.4f", step, epoch_count, torch.stack(losses).mean())
            losses.clear()


def quantize_embeddings(student):
    """Return the embedding table as int8, and each row's scale."""
    rows = torch.arange(len(student.residual), device=DEVICE)
    table = torch.cat([student.embed_rows(batch) for batch in rows.split(65_536)])
    scales = (table.abs().amax(1, keepdim=True) / EMBEDDING_LEVELS).half()
    return (table / scales).round().clamp(-EMBEDDING_LEVELS, EMBEDDING_LEVELS).to(torch.int8), scales


def compute_logits(student, table, vocabulary, rows):
    """Return the token head's mean over the target for rows that have one, and else the text head's logits."""
    tokens, positions = tokenize_for_student([row[0] for row in rows])
    embedding_rows, lengths = vocabulary.find_rows(tokens.hashes), np.diff(tokens.offsets)
    character_offsets = to_tensor(positions % (1 << POSITION_BITS))
    spans, logits = to_tensor([row[1:3] for row in rows]), torch.zeros(len(rows), 3, device=DEVICE)
    for length in np.unique(lengths[lengths > 0]).tolist():
        batch = to_tensor(np.flatnonzero(lengths == length))
        indexes = to_tensor(tokens.offsets)[batch] + torch.arange(length, device=DEVICE)[:, None]
        text_logits, token_logits = student(table[embedding_rows[indexes]])
        is_in_target = (character_offsets[indexes] >= spans[batch, 0]) & (character_offsets[indexes] < spans[batch, 1])
        target_logits = average_where(token_logits.transpose(0, 1), is_in_target.T)
        logits[batch] = torch.where(is_in_target.any(0)[:, None], target_logits, text_logits)
    return logits.cpu().numpy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedding-size", type=int, default=64)
    parser.add_argument("--hidden-size", type=int, default=96)
    parser.add_argument("--layer-count", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    name = f"encoder-{options.embedding_size}-{options.hidden_size}-{options.layer_count}"
    logging.basicConfig(format=f"%(asctime)s {name}: %(message)s")
    log.setLevel(logging.INFO)
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    vocabulary = Vocabulary()
    student = Student(options.embedding_size, options.hidden_size, options.layer_count).to(DEVICE)
    train_student(student, vocabulary, 60 * options.minutes)
    torch.set_grad_enabled(False)
    embeddings, scales = quantize_embeddings(student.eval())
    layers = {key: value for key, value in student.state_dict().items() if key.startswith(("gru", "text", "token"))}
    arrays = {
        key: value.cpu().numpy() for key, value in (layers | {"embeddings": embeddings, "scales": scales}).items()
    }
    np.savez_compressed(CACHE_DIRECTORY / f"{name}.npz", hashes=vocabulary.hashes, **arrays)
    table, metrics = embeddings * scales.float(), {}
    for set_name, rows in load_labelled_sets()["tests"].items():
        if "val" in set_name.split("-"):
            logits = compute_logits(student, table, vocabulary, rows)
            metrics[set_name] = compute_metric(set_name, [row[3] for row in rows], logits)
    log.info(format_metrics(metrics))


if __name__ == "__main__":
    main()
