#!/bin/sh
# A Teller for CoDraw. Results: docs/codraw_teller_rl.md.
#
# The Teller sees positions on a finer grid than the paper's, and a misplaced piece costs it more than the similarity
# charges. Each message is also compared on just its own pieces. So it learns to say where things are.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../codraw_teller_rl.py" \
    --data "$data/codraw" --drawer-epochs 8 --xe-epochs 14 --columns 5 --rows 4 \
    --rl-epochs 3.6 --lr 1.2e-3 --kl-coef 0.003 --distance-penalty 2 --piece-weight 0.5 \
    --eval-every 1000 \
    "$@"
