# The same files as `make image`, for those who build with a container engine.
FROM rust:1.100-bookworm AS build
WORKDIR /src
COPY . .
RUN make build && scripts/setup.sh image && scripts/image.sh target/release/causeway /image

FROM scratch
COPY --from=build /image /
ENV PATH=/bin
ENTRYPOINT ["/bin/causeway"]
