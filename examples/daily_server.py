"""The second process of train_daily.py. For each folder that it is told of, it applies that day's
changes to its compacted model, scores the day's test examples, and prints the log loss."""

import sys
from pathlib import Path

import torch
from click_features import Bags
from click_report import Scores
from daily_model import DailyModel
from safetensors.torch import load_file

import torch_sparsegrad as tsg


def main() -> None:
    served = tsg.distributed.load_for_serving(sys.argv[1], DailyModel(max_rows=0))
    print("ready", flush=True)
    for line in sys.stdin:
        day, scores = Path(line.rstrip("\n")), Scores()
        tsg.nn.apply_changes(served, load_file(day / "changes.safetensors"))
        for keys, labels, bags in torch.load(day / "test.pt", weights_only=True):
            scores.add(served(keys, [Bags(*each) for each in bags]), labels)
        print(scores.log_loss, flush=True)


if __name__ == "__main__":
    main()
