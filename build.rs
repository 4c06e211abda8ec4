//! Generates the messages, the gRPC server and client, and the JSON code from `proto/`.

use std::error::Error;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use protox::prost_reflect::prost_types::FileDescriptorSet;
use protox::prost_reflect::prost_types::field_descriptor_proto::Type;
use protox::prost_reflect::{DescriptorPool, FieldDescriptor, Kind, MessageDescriptor};

/// Well-known types whose JSON form `src/proto/well_known.rs` supplies.
const WELL_KNOWN: [&str; 3] = ["Struct", "Timestamp", "Value"];

/// The one message that prints its empty fields too (specification 3.1.4).
const PRINTED_WHOLE: &str = ".lf.a2a.v1.ListTasksResponse";

/// The messages that `src/task/raw.rs` has again with their content left encoded, and their names there.
const RAW_TYPES: [(&str, &str); 7] = [
    ("lf.a2a.v1.Task", "RawTask"),
    ("lf.a2a.v1.TaskStatus", "RawStatus"),
    ("lf.a2a.v1.TaskStatusUpdateEvent", "RawStatusUpdate"),
    ("lf.a2a.v1.TaskArtifactUpdateEvent", "RawArtifactUpdate"),
    ("lf.a2a.v1.Artifact", "RawArtifact"),
    ("lf.a2a.v1.Part", "RawPart"),
    ("google.protobuf.Struct", "RawStruct"),
];

/// The fields of those types that folding looks into, and their labels. Any other message stays as bytes.
const OPENED_FIELDS: [(&str, &str); 6] = [
    ("lf.a2a.v1.Task.status", "optional"),
    ("lf.a2a.v1.Task.metadata", "optional"),
    ("lf.a2a.v1.TaskStatusUpdateEvent.status", "optional"),
    ("lf.a2a.v1.TaskStatusUpdateEvent.metadata", "optional"),
    ("lf.a2a.v1.TaskArtifactUpdateEvent.artifact", "required"),
    ("lf.a2a.v1.Artifact.metadata", "optional"),
];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let compiler = compile(&["a2a.proto", "worker.proto"])?;
    // Unlike `file_descriptor_set`, this keeps the `google.api` options for reflection.
    let descriptors = compiler.encode_file_descriptor_set();
    fs::write(out.join("descriptors.bin"), &descriptors)?;

    let mut messages = tonic_prost_build::configure()
        .build_server(false)
        .btree_map(".")
        .bytes(".")
        .enum_attribute(".", "#[non_exhaustive]");
    for name in WELL_KNOWN {
        let (proto, rust) = paths(name);
        messages = messages.extern_path(proto, rust);
    }
    messages.compile_fds(compiler.file_descriptor_set())?;

    // A worker's events and messages stay encoded until each is used, so that a bad one fails only its
    // own turn.
    fs::create_dir_all(out.join("server"))?;
    tonic_prost_build::configure()
        .build_client(false)
        .out_dir(out.join("server"))
        .extern_path(".lf.a2a.v1", "crate::proto")
        .extern_path(".lf.a2a.v1.StreamResponse", "crate::proto::Update")
        .compile_fds(with_child_messages_as_bytes(compiler.file_descriptor_set()))?;

    // The tests play the part of a worker with this client.
    fs::create_dir_all(out.join("tests"))?;
    tonic_prost_build::configure()
        .build_server(false)
        .out_dir(out.join("tests"))
        .extern_path(".lf.a2a.v1", "a2ad::proto")
        .compile_fds(compiler.file_descriptor_set())?;

    let whole = json(&descriptors, PRINTED_WHOLE, |builder| builder.emit_fields())?;
    let rest = json(&descriptors, ".lf.a2a.v1", |builder| builder.exclude([PRINTED_WHOLE]))?;
    fs::write(out.join("json.rs"), whole + &keep_null_data(&rest)?)?;

    let schema = compiler.descriptor_pool();
    fs::write(out.join("raw.rs"), raw_types(&schema)?)?;
    fs::write(out.join("shapes.rs"), shapes(&schema)?)?;
    if env::var_os("CARGO_FEATURE_ADMIN").is_some() {
        admin(&out)?;
    }
    Ok(())
}

fn compile(files: &[&str]) -> Result<protox::Compiler, Box<dyn Error>> {
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).include_source_info(true).open_files(files)?;
    Ok(compiler)
}

/// On the wire, a field of bytes is the same as one that holds a message.
fn with_child_messages_as_bytes(mut schema: FileDescriptorSet) -> FileDescriptorSet {
    let messages = schema.file.iter_mut().flat_map(|file| &mut file.message_type);
    let commands = messages.filter(|it| matches!(it.name(), "Call" | "ChildAnswer"));
    for field in commands.flat_map(|it| &mut it.field).filter(|it| it.name() == "message") {
        field.set_type(Type::Bytes);
        field.type_name = None;
    }
    schema
}

/// The library gets the admin service's server. The binary and the tests get its client and its
/// JSON, so that none of it is public.
fn admin(out: &Path) -> Result<(), Box<dyn Error>> {
    let compiler = compile(&["admin.proto"])?;
    let descriptors = compiler.encode_file_descriptor_set();
    for (folder, library) in [("admin_server", "crate"), ("admin_client", "::a2ad")] {
        fs::create_dir_all(out.join(folder))?;
        tonic_prost_build::configure()
            .build_server(library == "crate")
            .build_client(library != "crate")
            .out_dir(out.join(folder))
            .extern_path(".lf.a2a.v1", format!("{library}::proto"))
            .extern_path(".google.protobuf.Timestamp", format!("{library}::proto::Timestamp"))
            .compile_fds(compiler.file_descriptor_set())?;
    }
    let json = json(&descriptors, ".a2ad.admin.v1", |builder| {
        builder.emit_fields().extern_path(".lf.a2a.v1", "::a2ad::proto")
    })?;
    fs::write(out.join("admin_client/json.rs"), json.replace("crate::proto::", "::a2ad::proto::"))?;
    Ok(fs::write(out.join("admin_server/descriptors.bin"), descriptors)?)
}

fn paths(well_known: &str) -> (String, String) {
    (format!(".google.protobuf.{well_known}"), format!("crate::proto::{well_known}"))
}

fn json(
    descriptors: &[u8],
    prefix: &str,
    configure: impl FnOnce(&mut pbjson_build::Builder) -> &mut pbjson_build::Builder,
) -> Result<String, Box<dyn Error>> {
    let mut builder = pbjson_build::Builder::new();
    builder.register_descriptors(descriptors)?.btree_map(["."]).ignore_unknown_fields();
    for name in WELL_KNOWN {
        let (proto, rust) = paths(name);
        builder.extern_path(proto, rust);
    }
    let packages = configure(&mut builder).generate(&[prefix], |_| Ok(Vec::new()))?;
    Ok(String::from_utf8(packages.into_iter().flat_map(|(_, code)| code).collect())?)
}

/// pbjson reads `{"data": null}` as a part without content, but there `null` is the content.
fn keep_null_data(code: &str) -> Result<String, Box<dyn Error>> {
    let lossy = "map_.next_value::<::std::option::Option<_>>()?.map(part::Content::Data)";
    if !code.contains(lossy) {
        return Err("pbjson generates other code for Part.data than build.rs expects".into());
    }
    Ok(code.replace(lossy, "Some(part::Content::Data(map_.next_value()?))"))
}

/// Writes each of [`RAW_TYPES`] with all of its fields, and a constant for each field's number.
fn raw_types(schema: &DescriptorPool) -> Result<String, Box<dyn Error>> {
    let mut code = String::new();
    for (proto, rust) in RAW_TYPES {
        let message = schema.get_message_by_name(proto).ok_or(proto)?;
        let mut fields = String::new();
        let mut numbers = String::new();
        for field in message.fields() {
            let number = field.number();
            writeln!(numbers, "pub(crate) const {}: u32 = {number};", field.name().to_uppercase())?;
            match field.containing_oneof().filter(|it| !it.is_synthetic()) {
                None => fields += &raw_field(&field)?,
                Some(oneof) if oneof.fields().next().as_ref() == Some(&field) => {
                    let name = format!("Raw{}", camel_case(oneof.name()));
                    let tags = Vec::from_iter(oneof.fields().map(|it| it.number().to_string()));
                    writeln!(fields, "#[prost(oneof = {name:?}, tags = {:?})]", tags.join(", "))?;
                    writeln!(fields, "pub(crate) {}: Option<{name}>,", oneof.name())?;
                    code += &raw_oneof(&name, oneof.fields())?;
                }
                Some(_) => {}
            }
        }
        writeln!(code, "#[derive(Clone, PartialEq, prost::Message)]")?;
        writeln!(code, "pub(crate) struct {rust} {{\n{fields}}}")?;
        writeln!(code, "#[allow(dead_code)]\nimpl {rust} {{\n{numbers}}}")?;
    }
    Ok(code)
}

fn raw_field(field: &FieldDescriptor) -> Result<String, Box<dyn Error>> {
    let opened = OPENED_FIELDS.into_iter().find(|(name, _)| *name == field.full_name());
    let label = match opened {
        Some((_, label)) => label,
        None if field.is_list() => "repeated",
        None if field.supports_presence() => "optional",
        None => "",
    };
    let (encoding, rust) = match field.kind() {
        Kind::Message(entry) if field.is_map() && has_message_values(&entry) => {
            (r#"btree_map = "string, bytes""#.into(), "std::collections::BTreeMap<String, Vec<u8>>")
        }
        Kind::Message(inner) if opened.is_some() => {
            let raw = RAW_TYPES.into_iter().find(|(proto, _)| *proto == inner.full_name());
            ("message".into(), raw.ok_or("an opened field needs a raw type")?.1)
        }
        Kind::Message(_) | Kind::Bytes if !field.is_map() => (r#"bytes = "vec""#.into(), "Vec<u8>"),
        Kind::Enum(values) => {
            (format!(r#"enumeration = "crate::proto::{}""#, values.name()), "i32")
        }
        Kind::String => ("string".into(), "String"),
        Kind::Bool => ("bool".into(), "bool"),
        _ => return Err(no_raw_form(field)),
    };
    let rust = match label {
        "repeated" => format!("Vec<{rust}>"),
        "optional" => format!("Option<{rust}>"),
        _ => rust.into(),
    };
    let encoding = if label.is_empty() { encoding } else { format!("{encoding}, {label}") };
    // An artifact's own id is named as a task's is.
    let name =
        if field.full_name() == "lf.a2a.v1.Artifact.artifact_id" { "id" } else { field.name() };
    Ok(format!("#[prost({encoding}, tag = \"{}\")]\npub(crate) {name}: {rust},\n", field.number()))
}

fn has_message_values(map_entry: &MessageDescriptor) -> bool {
    map_entry.map_entry_key_field().kind() == Kind::String
        && map_entry.map_entry_value_field().kind().as_message().is_some()
}

/// Every member stays as bytes, a text too.
fn raw_oneof(
    name: &str,
    members: impl Iterator<Item = FieldDescriptor>,
) -> Result<String, Box<dyn Error>> {
    let mut code =
        format!("#[derive(Clone, PartialEq, prost::Oneof)]\npub(crate) enum {name} {{\n");
    for member in members {
        if !matches!(member.kind(), Kind::String | Kind::Bytes | Kind::Message(_)) {
            return Err(no_raw_form(&member));
        }
        writeln!(code, r#"#[prost(bytes = "vec", tag = "{}")]"#, member.number())?;
        writeln!(code, "{}(Vec<u8>),", camel_case(member.name()))?;
    }
    Ok(code + "}\n")
}

fn no_raw_form(field: &FieldDescriptor) -> Box<dyn Error> {
    format!("build.rs has no raw form for the type of {}", field.full_name()).into()
}

fn camel_case(snake_case: &str) -> String {
    snake_case.split_terminator('_').map(|word| word[..1].to_uppercase() + &word[1..]).collect()
}

/// Writes the `Shape` of `src/task/weight.rs`, which names every message that A2A's methods can carry.
fn shapes(schema: &DescriptorPool) -> Result<String, Box<dyn Error>> {
    let service = schema.get_service_by_name("lf.a2a.v1.A2AService").ok_or("A2AService is gone")?;
    let mut requests = String::new();
    let mut unvisited = Vec::new();
    for method in service.methods() {
        writeln!(requests, "{:?} => Self::{},", method.name(), shape_name(&method.input()))?;
        unvisited.extend([method.input(), method.output()]);
    }
    let mut names = Vec::new();
    let mut fields = String::new();
    while let Some(message) = unvisited.pop() {
        let name = shape_name(&message);
        if names.contains(&name) {
            continue;
        }
        for field in message.fields() {
            if let Kind::Message(inner) = field.kind() {
                let number = field.number();
                writeln!(fields, "(Self::{name}, {number}) => Self::{},", shape_name(&inner))?;
                unvisited.push(inner);
            }
        }
        names.push(name);
    }
    let names = names.join(",\n");
    Ok(format!(
        "/// The type of a protobuf message.
        #[derive(Clone, Copy)]
        #[allow(dead_code, clippy::all)]
        pub(crate) enum Shape {{ {names} }}

        impl Shape {{
            /// The request of the gRPC method with this name.
            pub(crate) fn of_request(method: &str) -> Option<Self> {{
                Some(match method {{ {requests} _ => return None }})
            }}

            /// The type of the field with this number, if that is a message.
            fn field(self, number: u32) -> Option<Self> {{
                Some(match (self, number) {{ {fields} _ => return None }})
            }}
        }}"
    ))
}

/// A nested message, such as a map's entry, is named after its parent too.
fn shape_name(message: &MessageDescriptor) -> String {
    message.parent_message().as_ref().map(shape_name).unwrap_or_default() + message.name()
}
