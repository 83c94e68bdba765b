# For AMD, vllm/vllm-openai-rocm; for CPUs, vllm/vllm-openai-cpu.
ARG VLLM_IMAGE=vllm/vllm-openai
ARG VLLM_TAG=v0.36.0
FROM ${VLLM_IMAGE}:${VLLM_TAG}

# safeserve gets an environment of its own, so none of the image's packages changes.
RUN --mount=type=bind,target=/src /src/scripts/install-isolated /opt/safeserve \
    && ln -s /opt/safeserve/bin/safeserve /usr/local/bin/safeserve \
    && install -d -m 1777 /var/lib/safeserve

ENV SAFESERVE_PROFILE_DIR=/var/lib/safeserve
VOLUME /var/lib/safeserve
ENTRYPOINT ["safeserve", "serve"]

# With --build-arg SHIM=1, `vllm serve` also goes through safeserve, for launchers that replace the entrypoint.
ARG SHIM=
ENV PATH=${SHIM:+/opt/safeserve/shim:}${PATH}
