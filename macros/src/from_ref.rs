//! `#[derive(FromRef)]`.

use std::collections::HashSet;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote_spanned};
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Field, Result};

pub(crate) fn expand_derive(input: &DeriveInput) -> Result<TokenStream> {
    let Data::Struct(data) = &input.data else {
        let message = "`FromRef` can be derived only for a struct";
        return Err(Error::new_spanned(&input.ident, message));
    };
    let name = &input.ident;
    let (impl_generics, type_generics, where_clause) = input.generics.split_for_impl();
    let (mut implementations, mut seen_types) = (TokenStream::new(), HashSet::new());
    for (field, member) in data.fields.iter().zip(data.fields.members()) {
        if is_skipped(field)? {
            continue;
        }
        let field_type = &field.ty;
        if !seen_types.insert(field_type.to_token_stream().to_string()) {
            let message = "an earlier field has the same type, so `State` cannot choose; \
                           wrap one in a newtype, or mark it `#[from_ref(skip)]`";
            return Err(Error::new_spanned(field, message));
        }
        implementations.extend(quote_spanned! {field_type.span()=>
            #[automatically_derived]
            impl #impl_generics ::tambour::extract::FromRef<#name #type_generics> for #field_type
            #where_clause
            {
                #[allow(clippy::clone_on_copy)]
                fn from_ref(state: &#name #type_generics) -> Self {
                    ::core::clone::Clone::clone(&state.#member)
                }
            }
        });
    }
    Ok(implementations)
}

fn is_skipped(field: &Field) -> Result<bool> {
    let mut is_skipped = false;
    for attribute in &field.attrs {
        if attribute.path().is_ident("from_ref") {
            attribute.parse_nested_meta(|option| {
                is_skipped = option.path.is_ident("skip");
                match is_skipped {
                    true => Ok(()),
                    false => Err(option.error("unknown option; the only one is `skip`")),
                }
            })?;
        }
    }
    Ok(is_skipped)
}
