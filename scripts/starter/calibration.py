"""Calibrates a distilled model on gold labels."""

import numpy as np

from moodwire_trainer.evaluation.metrics import compute_drift_reference, evaluate_examples
from moodwire_trainer.fit.tuning import fit_temperature
from moodwire_trainer.training import WeightTable


def calibrate_model(model, held_out):
    """Recalibrate on gold labels, since the fit reproduces the teacher's confidence and not its accuracy."""
    temperature = fit_temperature(model.score_batch(held_out.texts).logits, held_out.targets)
    weights = WeightTable(model.keys, model.weights.T, model.counts.T, np.array(model.card.intercepts), model.encoder)
    weights = weights.apply_temperature(temperature).round_weights()
    card = model.card.model_copy(update={
        "intercepts": tuple(weights.intercepts.tolist()),
        "fit": model.card.fit.model_copy(update={"temperature": model.card.fit.temperature * temperature}),
        "data": model.card.data.model_copy(update={"held_out_rows": len(held_out.texts)}),
    })  # fmt: skip
    model = weights.to_model(card)
    reference = compute_drift_reference(model.score_batch(held_out.texts))
    return weights.to_model(
        card.model_copy(update={"evaluation": evaluate_examples(model, held_out), "reference": reference})
    )
