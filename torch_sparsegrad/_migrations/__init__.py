"""Opens what earlier releases stored. No other folder knows about an older format."""

from .._base.formats import migrations
from . import changes, checkpoints, pickles

migrations["changes"] = changes.upgrade_changes
migrations["checkpoint"] = checkpoints.CheckpointOfFormat1
migrations["pickle"] = pickles.upgrade
migrations["FTRL's settings"] = pickles.ftrl_settings
