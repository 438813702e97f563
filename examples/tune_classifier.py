"""Tune a scikit-learn classifier of handwritten digits, with Optuna choosing and pruning.

pip install '.[optuna]' scikit-learn && python examples/tune_classifier.py
"""

import optuna
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

import ebbtide
from ebbtide import tune

EPOCHS = 10
images, labels = load_digits(return_X_y=True)
train_x, test_x, train_y, test_y = train_test_split(images / 16, labels, random_state=0)


def suggest(trial):
    return {
        "alpha": trial.suggest_float("alpha", 1e-6, 1, log=True),
        "loss": trial.suggest_categorical("loss", ["hinge", "log_loss"]),
    }


def train(trial):
    first, model = trial.checkpoint or (0, SGDClassifier(**trial.config, random_state=0))
    for epoch in range(first, EPOCHS):
        model.partial_fit(train_x, train_y, classes=range(10))
        trial.report(model.score(test_x, test_y), checkpoint=(epoch + 1, model))


optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
with ebbtide.Client() as client:
    results = tune.run(client, train, tune.Study(study, suggest, count=30))

best = max((result for result in results if not result.pruned), key=lambda result: result.value)
print(f"Accuracy {best.value:.3f} with {best.config}")
print(f"{sum(result.pruned for result in results)} of {len(results)} trials were pruned")
