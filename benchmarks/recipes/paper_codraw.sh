#!/bin/sh
# CoDraw's Teller and Drawer (Kim, Kitaev et al., 2019), with the sizes, estimator and schedule of the released code.
# It needs a GPU.
#
# What still differs:
# - RL goes through shuffled epochs, and does not draw scenes with replacement. 240 epochs are its 60,000 updates.
# - The dialogue can end only between messages, and a message that reaches the limit keeps its last word.
# - Tokens are scored under the same masks that sampled them.
# - The people's empty messages are left out.
# - The Drawers and the supervised Teller keep the weights that validated best, and not their last ones.
# - A Drawer's logits for adding a piece start at -6.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../codraw_teller_rl.py" \
    --data "$data/codraw" --no-anneal-lr --min-count 1 --max-length 2500 \
    --drawer-width 256 --no-drawer-attention --position-weight 1 \
    --drawer-epochs 15 --drawer-batch-size 16 --drawer-lr 1e-3 \
    --width 1024 --embed-width 256 --tag-width 128 --no-checklist --dropout 0.5 --aux-weight 6 \
    --xe-epochs 40 --xe-lr 1e-3 \
    --rl-epochs 240 --lr 3e-5 --baseline constant --samples 1 --output-scale 3 --kl-coef 0 \
    "$@"
