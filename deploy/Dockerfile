# From the repository's root: docker build -f deploy/Dockerfile -t pombal:0.1.0 .
FROM mambaorg/micromamba:2 AS micromamba

FROM rust:1.95-bookworm AS build
# With it, RocksDB is fetched instead of compiled.
COPY --from=micromamba /bin/micromamba /usr/local/bin/
WORKDIR /source
COPY . .
RUN make build && mkdir /empty

# The C and C++ runtimes and the CA certificates, and no shell.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /source/target/release/pombal /usr/local/bin/pombal
COPY --from=build --chown=65532:65532 /empty /var/lib/pombal
USER 65532:65532
WORKDIR /var/lib/pombal
EXPOSE 8080 7400 7401
ENTRYPOINT ["/usr/local/bin/pombal"]
CMD ["serve"]
