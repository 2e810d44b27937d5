#!/bin/sh
# RFNet (Jiang et al., 2018), with the sizes, estimator and schedule of its released run scripts. It needs a GPU.
#
# What still differs:
# - The data is Flickr8k with two sources of 5 vectors each. The paper has COCO, five CNNs, and 10 crops of each photo.
#   Give --data and --features for those.
# - Regions are projected to the model's width, attention is a quarter as wide, and word vectors are tied.
# - Dropout acts on the image features, the word vectors and the output, and not on the decoder's carried state.
# - Weights do not start uniform between -0.1 and 0.1.
# - Scheduled sampling rises evenly to 0.25, and not in steps of 0.05 every 5 epochs.
# - RL's rate is constant, as in the run scripts. The original can also decay it in steps, and we have no flag for that.
# - The original stops early and has no last epoch. The epochs here are only ceilings.
# - Unknown words are never written, and the reward sees whole references.
data="${SEQRL_DATA:-data}"
exec python "$(dirname "$0")/../../scst.py" \
    --data "$data/flickr8k" --features "$data/flickr8k/siglip_base.npz" "$data/flickr8k/dinov2_small.npz" \
    --model fusion --width 512 --fusion-steps 8 --review-steps 8 --top-words 1000 --min-count 6 --max-length 17 \
    --batch-size 10 --max-grad-value 1 --weight-decay 1e-5 \
    --optimizer-options betas=0.9,0.999 decoupled_weight_decay=False \
    --xe-epochs 50 --xe-lr 5e-4 --xe-schedule step --decay-epochs 3 \
    --dropout 0.3 --label-smoothing 0.1 --scheduled-sampling 0.25 \
    --rl-epochs 100 --lr 5e-5 --no-anneal-lr --baseline greedy --samples 5 --ent-coef 0.01 \
    --eval-every 5000 --patience 20 \
    "$@"
