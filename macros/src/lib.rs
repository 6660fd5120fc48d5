//! Tambour's procedural macros. Use them through `tambour`, with its `macros` or `openapi` feature.

mod from_ref;

use proc_macro::TokenStream;
use quote::{format_ident, quote};
use syn::punctuated::Punctuated;
use syn::{DeriveInput, Path, Token, parse_macro_input};

/// Implements `FromRef<Self>` for the type of each field, except those with `#[from_ref(skip)]`.
#[proc_macro_derive(FromRef, attributes(from_ref))]
pub fn derive_from_ref(input: TokenStream) -> TokenStream {
    from_ref::expand_derive(&parse_macro_input!(input as DeriveInput))
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}

/// Collects handlers that have a `#[utoipa::path]` attribute, for `OpenApiRouter::routes`.
#[proc_macro]
pub fn routes(input: TokenStream) -> TokenStream {
    let handlers = parse_macro_input!(input with Punctuated::<Path, Token![,]>::parse_terminated);
    let additions = handlers.iter().map(|handler| {
        // `#[utoipa::path]` defines the type `__path_NAME` beside the function `NAME`.
        let mut description = handler.clone();
        if let Some(segment) = description.segments.last_mut() {
            let name = &segment.ident;
            segment.ident = format_ident!("__path_{}", name, span = name.span());
            segment.arguments = syn::PathArguments::None;
        }
        quote!(.add_handler::<#description, _>(#handler))
    });
    quote!(::tambour::openapi::Routes::default() #(#additions)*).into()
}
