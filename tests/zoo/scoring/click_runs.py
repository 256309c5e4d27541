"""The training rows, the new rows and the runs that the drift and explanation tests share."""

import zoo
from tests.zoo.logs import generate_click_log

DATA = {"label": "click", "id": "id", "numeric": ["price"], "categorical": ["user", "site", "ad"]}
TRAIN = generate_click_log(4000)
NEW = generate_click_log(1500, seed=9)


def train_run(directory, models, data=DATA, train=TRAIN, **keywords):
    return zoo.run({"data": data, **models}, train=train, workspace=directory, quiet=True, **keywords).final
