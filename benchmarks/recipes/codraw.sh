#!/bin/sh
# A Teller for CoDraw. Results: docs/codraw_teller_rl.md. It needs seqrl[codraw].
#
# The Teller sees positions on a finer grid than the paper's, and a misplaced piece costs it more than the similarity
# charges. Each message is also compared on just its own pieces. So it learns to say where things are.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../codraw_teller_rl.py" \
    --data "$data/codraw" --drawer-epochs 8 --xe-epochs 14 --columns 5 --rows 4 \
    --rl-epochs 3.6 --lr 8e-4 --distance-penalty 2 --piece-weight 0.5 \
    --nearest-drawer --eval-every 1000 \
    "$@"
