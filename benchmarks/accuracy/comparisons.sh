#!/usr/bin/env bash
# The comparisons of docs/results.md. Each resumes, and passes its other arguments on to `coaching compare`.
#
#   benchmarks/accuracy/comparisons.sh estimators --workdir=runs/estimators
set -euo pipefail

# Only the last step is scored and saved. This changes no weight, and saves much of a short run's time.
quiet=(--config.eval_every=100000 --config.checkpoint_every=100000 --config.log_every=500)
digits=(--config=digits --config.steps_per_call=50)
methods=supervised,pseudo_label,temporal_ensemble,mean_teacher,vat,lga,ict,mixmatch,self_training,uda,fixmatch,freematch,coaching
aligned=+method.alignment=true  # Fashion-MNIST's classes are known to be even, which no preset assumes

case "${1-}" in
  estimators)
    # Tuning gave exact, cosine and dot the preset's values, and these two their own.
    taylor=teacher.lr=0.0374+teacher.weight_decay=0.00121+student.lr=0.085+method.feedback_weight=1.87+method.uda_weight=1.25
    discrete=teacher.lr=0.05+teacher.weight_decay=0.002+student.lr=0.1+method.feedback_weight=1+method.uda_weight=2
    arms=supervised,uda
    for estimator in exact cosine dot "taylor+$taylor" "discrete+$discrete"; do
      arms+=",coaching+method.feedback=$estimator"
    done
    comparison=("${digits[@]}" --seeds=50 --methods="$arms")
    ;;
  feedback_alone)
    comparison=(--config=digits_feedback --config.steps_per_call=50 --seeds=10)
    comparison+=(--methods=coaching,coaching+method.feedback=exact)
    ;;
  fashion_mnist)
    comparison=(--config=fashion_mnist --config.seed=10 --config.data.split_seed=10 --seeds=5)
    comparison+=(--methods="supervised,pseudo_label,uda$aligned,coaching$aligned,coaching$aligned+finetune")
    ;;
  digits_methods)
    freematch=coaching+method.consistency=freematch+method.threshold_decay=0.99+method.uda_weight=1.28
    freematch+=+method.feedback_weight=0.551+teacher.lr=0.0351+teacher.weight_decay=0.0000946+student.lr=0.132
    vat=coaching+method.consistency=vat+method.vat_radius=0.5+method.uda_weight=1
    comparison=("${digits[@]}" --seeds=10 --methods="$methods,$freematch,$vat")
    ;;
  fashion_methods)
    methods=${methods/uda/uda$aligned}$aligned
    other=coaching+method.uda_weight=1+method.consistency
    comparison=(--config=fashion_mnist --config.seed=20 --config.data.split_seed=20 --seeds=3 --config.steps=3000)
    # As in the preset, the labels alone get twice the steps, which cost half as much.
    comparison+=(--methods="${methods/supervised/supervised+steps=6000},$other=freematch+method.threshold_decay=0.99,$other=vat+method.vat_radius=0.15")
    ;;
  *)
    echo "usage: $0 estimators|feedback_alone|fashion_mnist|digits_methods|fashion_methods --workdir=DIR [--config.KEY=VALUE ...]" >&2
    exit 2
    ;;
esac
exec coaching compare "${comparison[@]}" "${quiet[@]}" "${@:2}"
