# From the top of the checkout: docker build -f launch/Dockerfile -t IMAGE .
FROM python:3.11-slim
ARG ACCELERATOR=tpu
COPY pyproject.toml setup.py README.md LICENSE launch/constraints.txt /source/
COPY coaching_jax /source/coaching_jax
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[${ACCELERATOR}]" && rm -r /source
# With no shell in between, Kubernetes' SIGTERM reaches the trainer, which saves.
ENTRYPOINT ["coaching"]
