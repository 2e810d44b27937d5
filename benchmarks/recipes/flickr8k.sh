#!/bin/sh
# Captions for Flickr8k, from SigLIP's features. Results: docs/scst.md.
#
# The discriminability term keeps the captions specific. The KL term and the repeat penalty keep their grammar, which
# the retriever does not see. With only 6,000 photos RL overfits, so the image's dropout stays on.
# Most of a SigLIP vector is the same for every photo, so the mean is taken off.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../scst.py" \
    --data "$data/flickr8k" --features "$data/flickr8k/siglip_base.npz" --center-features \
    --width 256 --dropout 0.3 --xe-lr 5e-3 --xe-epochs 7 --eval-every 376 \
    --rl-epochs 24 --lr 6e-4 --encoder-dropout \
    --discriminability-weight 0.2 --kl-coef 0.005 --repeat-penalty 0.1 \
    "$@"
