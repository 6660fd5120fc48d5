//! Generates tonic's server and client for `examples/grpc/echo.proto`. The methods are listed here
//! so that the build needs no `protoc`. Code from `tonic-prost-build` is served in the same way.

use tonic_build::manual::{Builder, Method, MethodBuilder, Service};

fn describe_method(route_name: &str) -> MethodBuilder {
    Method::builder()
        .name(route_name.to_lowercase())
        .route_name(route_name)
        .input_type("super::Text")
        .output_type("super::Text")
        .codec_path("tonic_prost::ProstCodec")
}

fn main() {
    let methods = [
        describe_method("Repeat"),
        describe_method("Split").server_streaming(),
        describe_method("Join").client_streaming(),
        describe_method("Chat")
            .client_streaming()
            .server_streaming(),
    ];
    let mut service = Service::builder().package("echo").name("Echo");
    for method in methods {
        service = service.method(method.build());
    }
    Builder::new().compile(&[service.build()]);
    println!("cargo::rerun-if-changed=build.rs");
}
