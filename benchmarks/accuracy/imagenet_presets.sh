#!/usr/bin/env bash
# The ImageNet presets' own losses on CIFAR-100, with 10% of its labels and a small network. Each part resumes.
#
#   benchmarks/accuracy/imagenet_presets.sh CIFAR100_FOLDERS WORKDIR seeds|rounds|shards|literal [SEED...]
set -euo pipefail
data=$1 root=$2 part=$3
shift 3
small=(
  --config.student.arch=cnn16 --config.teacher.arch=cnn16 --config.batch_size=128 --config.steps=3000
  --config.student.lr=0.08 --config.teacher.lr=0.05 --config.student.warmup_steps=100 --config.teacher.warmup_steps=100
  --config.data.split=stratified --config.data.num_validation=5000 --config.data.image_size=32 --config.data.eval_crop=1
)
folders=("--config.data.path=$data" --config.augment.crop=4)

for seed in "${@:-1}"; do
  flags=("${small[@]}" "--config.seed=$seed" "--config.data.split_seed=$seed")
  runs=$root/seed_$seed
  case $part in
    seeds)
      for method in supervised uda coaching; do
        coaching train "--config=imagenet10:$method" "${flags[@]}" "${folders[@]}" "--workdir=$runs/$method"
      done
      coaching evaluate "$runs/coaching:teacher"
      ;;
    rounds)
      coaching rounds --config=imagenet10 --rounds=2 "${flags[@]}" "${folders[@]}" \
        "--config.teacher.init=$runs/coaching" "--workdir=$runs/rounds"
      ;;
    shards) # with the preset's Inception crop, which streams through tf.data
      [ -e "$root/shards/shards.json" ] || coaching data shard "$data" "--output=$root/shards"
      coaching train --config=imagenet10 "${flags[@]}" "--config.data.path=$root/shards" "--workdir=$runs/streamed"
      ;;
    literal) # each of these must be stopped
      for method in coaching uda; do
        status=0
        coaching train "--config=imagenet10:$method" "${flags[@]}" "${folders[@]}" --config.method.uda_backoff=false \
          "--workdir=$runs/literal_$method" || status=$?
        [ $status = 3 ]
      done
      ;;
    *)
      echo "Unknown part: $part" >&2
      exit 2
      ;;
  esac
done
