# From the top of the checkout: docker build -f launch/Dockerfile -t IMAGE .
FROM python:3.12-slim
ARG ACCELERATOR=tpu
COPY pyproject.toml setup.py README.md LICENSE /source/
COPY coaching_jax /source/coaching_jax
RUN pip install --no-cache-dir "/source[${ACCELERATOR}]" && rm -r /source
# With no shell in between, Kubernetes' SIGTERM reaches the trainer, which saves.
ENTRYPOINT ["coaching"]
