#!/bin/sh
# Captions for Flickr8k, by LoRA adapters in SmolVLM. Results: docs/vision_language.md. It needs seqrl[pretrained].
#
# So that a CPU can run it, it takes the first 300 training, 60 validation and 200 test photos, each as one tile.
# The reward is CIDEr-D, and SigLIP's score of photo and caption, which keeps the captions specific.
root="$(dirname "$0")/../.."
data="${SEQRL_DATA:-data}/flickr8k"
subset="runs/flickr8k_subset"
mkdir -p "$subset"
cat "$data/Flickr8k.token.txt" > "$subset/Flickr8k.token.txt"
head -300 "$data/Flickr_8k.trainImages.txt" > "$subset/Flickr_8k.trainImages.txt"
head -60 "$data/Flickr_8k.devImages.txt" > "$subset/Flickr_8k.devImages.txt"
head -200 "$data/Flickr_8k.testImages.txt" > "$subset/Flickr_8k.testImages.txt"
exec python "$root/examples/grpo.py" \
    --model HuggingFaceTB/SmolVLM-256M-Instruct \
    --processor-options do_image_splitting=False "size={'longest_edge': 512}" \
    --data "$subset" --photos "$data/images" --max-length 24 \
    --cider-weight 1 --reward-fn "$root/examples/siglip_reward.py:siglip" \
    --baseline loo --samples 5 --rl-steps 75 --lr 1e-3 --temperature 0.7 --eval-every 25 \
    "$@"
