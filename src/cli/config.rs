//! The config file. Its keys are the flags' names and pass through the flags' own parsers, so each
//! setting is defined once.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use a2ad::proto::AgentSkill;
use a2ad::{BoxError, Builder, Limit, Schedule, Server};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use super::agent::{AgentSettings, KINDS};
use super::settings::ServerSettings;
use super::values::read_text;

/// The command-line words of each flag that is set, by its name.
pub(super) type Values = BTreeMap<String, Vec<OsString>>;

pub(super) struct Config {
    pub(super) settings: ServerSettings,
    pub(super) named: BTreeMap<String, AgentSettings>,
    limits: BTreeMap<String, Limit>,
    pub(super) schedules: BTreeMap<String, Schedule>,
    /// One of the default agent's settings that was given, if any was.
    for_default: Option<String>,
    /// The settings that are not an agent's, as they were written.
    pub(super) server_values: Values,
}

/// Gives every setting of `serve` and `check` its `A2AD_*` variable.
pub(super) fn command(cli: Command) -> Command {
    let with_variable = |flag: Arg| match flag.get_long().map(super::variables::of_flag) {
        Some(variable) => flag.env(variable).hide_env(true),
        None => flag,
    };
    let note = "Each option is also an environment variable (--max-attempts is A2AD_MAX_ATTEMPTS) and a config key.";
    let prepare = |command: Command| {
        command.mut_args(with_variable).args_override_self(true).after_help(note)
    };
    cli.mut_subcommand("serve", prepare).mut_subcommand("check", prepare)
}

impl Config {
    /// `given` holds the flags and the environment, which win over the file.
    pub(super) fn load(file: Option<&Path>, given: Option<&ArgMatches>) -> Result<Self, BoxError> {
        let text = file.map(read_text).transpose()?.unwrap_or_default();
        Self::parse(&text, given).map_err(|Flaw { at, problem }| {
            let line = 1 + text.bytes().take(at).filter(|byte| *byte == b'\n').count();
            format!("{}:{line}: {problem}", file.unwrap_or(Path::new("")).display()).into()
        })
    }

    fn parse(text: &str, given: Option<&ArgMatches>) -> Result<Self, Flaw> {
        let mut table = DeTable::parse(text)?.into_inner();
        let limits =
            table.remove("limits").map(super::limits::read).transpose()?.unwrap_or_default();
        let schedules =
            table.remove("schedules").map(super::schedules::read).transpose()?.unwrap_or_default();
        let mut named = BTreeMap::new();
        if let Some(agents) = table.remove("agents") {
            for (name, agent) in subtable(agents, "agents")? {
                let mut table = subtable(agent, name.get_ref())?;
                refuse_server_settings(&table)?;
                let skills = skills(&mut table)?;
                let (mut agent, _): (AgentSettings, _) = read(table, None)?;
                agent.skills = skills;
                if !agent.names_an_agent() {
                    return Err(Flaw::at(
                        &name,
                        format!("the agent `{name}` needs one of {}", KINDS.join(", ")),
                    ));
                }
                named.insert(name.into_inner().into_owned(), agent);
            }
        }
        let skills = skills(&mut table)?;
        let (mut settings, values): (ServerSettings, _) = read(table, given)?;
        let flags = AgentSettings::augment_args(Command::new("agent"));
        let (mut of_agent, server_values): (Values, _) = values
            .into_iter()
            .partition(|(name, _)| flags.get_arguments().any(|flag| flag.get_long() == Some(name)));
        let for_default = of_agent.pop_last().map(|(name, _)| name);
        let for_default = for_default.or_else(|| skills.first().map(|_| "skills".into()));
        settings.agent.skills = skills;
        Ok(Self { settings, named, limits, schedules, for_default, server_values })
    }

    /// Checks everything that can be checked without a port or a store.
    pub(super) fn builder(&self) -> Result<Builder, BoxError> {
        let builder = self.add_agents(self.settings.apply(Server::builder())?)?;
        let builder = self.add_schedules(self.add_limits(builder));
        builder.check(self.settings.listen)?;
        Ok(builder)
    }

    pub(super) fn add_limits(&self, builder: Builder) -> Builder {
        self.limits.iter().fold(builder, |builder, (name, limit)| builder.limit(name, *limit))
    }

    pub(super) fn add_schedules(&self, builder: Builder) -> Builder {
        self.schedules
            .iter()
            .fold(builder, |builder, (name, it)| builder.schedule(name, it.clone()))
    }

    pub(super) fn add_agents(&self, mut builder: Builder) -> Result<Builder, BoxError> {
        if self.has_default_agent() {
            builder = builder.agent(self.settings.agent.build("")?);
        } else if let Some(name) = &self.for_default {
            let advice = "named agents do not inherit it, so put it under [agents.NAME]";
            return Err(
                format!("`{name}` is for the default agent, and there is none; {advice}").into()
            );
        }
        for (name, agent) in &self.named {
            builder = builder
                .agent(agent.build(name).map_err(|cause| format!("the agent {name:?}: {cause}"))?);
        }
        Ok(builder)
    }

    pub(super) fn names_an_agent(&self) -> bool {
        !self.named.is_empty() || self.settings.agent.names_an_agent()
    }

    pub(super) fn has_default_agent(&self) -> bool {
        self.named.is_empty() || self.settings.agent.names_an_agent()
    }
}

/// What is wrong, and at which byte of the file.
pub(super) struct Flaw {
    at: usize,
    problem: String,
}

impl Flaw {
    pub(super) fn at<T>(place: &Spanned<T>, problem: String) -> Self {
        Self { at: place.span().start, problem }
    }
}

impl From<toml::de::Error> for Flaw {
    /// The full message quotes the line, which may hold a password.
    fn from(error: toml::de::Error) -> Self {
        Self { at: error.span().unwrap_or_default().start, problem: error.message().into() }
    }
}

fn subtable<'a>(value: Spanned<DeValue<'a>>, name: &str) -> Result<DeTable<'a>, Flaw> {
    let flaw =
        Flaw::at(&value, format!("`{name}` must be a table; each agent is written [agents.NAME]"));
    if let DeValue::Table(table) = value.into_inner() { Ok(table) } else { Err(flaw) }
}

/// TOML puts a line that is added at the end of a file into the last table.
pub(super) fn refuse_server_settings(table: &DeTable<'_>) -> Result<(), Flaw> {
    let all = ServerSettings::augment_args(Command::new("a2ad"));
    let of_agent = AgentSettings::augment_args(Command::new("agent"));
    for (key, _) in table {
        let name = key.get_ref().replace('_', "-");
        let has = |flags: &Command| flags.get_arguments().any(|it| it.get_long() == Some(&name));
        if has(&all) && !has(&of_agent) && name != "config" {
            let advice = "move it above the tables, before the first line that starts with `[`";
            return Err(Flaw::at(key, format!("`{key}` is a setting of the server; {advice}")));
        }
    }
    Ok(())
}

fn skills(table: &mut DeTable<'_>) -> Result<Vec<AgentSkill>, Flaw> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
    struct Skill {
        id: String,
        name: String,
        description: String,
        tags: Vec<String>,
        examples: Vec<String>,
        #[serde(alias = "input_modes")]
        input_modes: Vec<String>,
        #[serde(alias = "output_modes")]
        output_modes: Vec<String>,
    }
    let Some(skills) = table.remove("skills") else { return Ok(Vec::new()) };
    let items = skills.get_ref().as_array().into_iter().flat_map(|items| items.iter());
    items.filter_map(|item| item.get_ref().as_table()).try_for_each(refuse_server_settings)?;
    let convert = |skill: Spanned<Skill>| {
        let flaw = Flaw::at(&skill, "a skill needs an id or a name".into());
        let Skill { id, name, description, tags, examples, input_modes, output_modes } =
            skill.into_inner();
        if id.is_empty() && name.is_empty() {
            return Err(flaw);
        }
        Ok(AgentSkill {
            id,
            name,
            description,
            tags,
            examples,
            input_modes,
            output_modes,
            ..Default::default()
        })
    };
    Vec::deserialize(ValueDeserializer::from(skills))?.into_iter().map(convert).collect()
}

/// Reads a table's keys as the flags of `T`, with those in `given` in their place. Also gives the
/// words of the flags that are set.
fn read<T: Args + FromArgMatches>(
    table: DeTable<'_>,
    given: Option<&ArgMatches>,
) -> Result<(T, Values), Flaw> {
    let mut parser =
        T::augment_args(Command::new("a2ad").no_binary_name(true).disable_help_flag(true));
    parser.build();
    let mut flags = Values::new();
    for (key, value) in &table {
        let name = key.get_ref().replace('_', "-");
        let flag =
            parser.get_arguments().find(|flag| flag.get_long() == Some(&name) && name != "config");
        let words = flag
            .ok_or_else(|| unknown(&parser, &name))
            .and_then(|flag| words(flag, value.get_ref()));
        let words = words.map_err(|problem| Flaw::at(key, format!("`{key}` {problem}")))?;
        if let Err(error) = parser.clone().try_get_matches_from(&words) {
            let cause = std::error::Error::source(&error)
                .map_or_else(|| error.kind().to_string(), ToString::to_string);
            return Err(Flaw::at(key, format!("`{key}` has a bad value: {cause}")));
        }
        if flags.insert(name, words).is_some() {
            return Err(Flaw::at(key, format!("`{key}` is set twice")));
        }
    }

    let overriding: Vec<_> = given.iter().flat_map(|given| overrides(&parser, given)).collect();
    // Naming an agent replaces one of any kind that was named with less say.
    let naming = overriding.iter().filter(|it| KINDS.contains(&it.0) && !it.2.is_empty());
    let strongest = naming.map(|it| it.1).max();
    flags.retain(|name, _| strongest.is_none() || !KINDS.contains(&name.as_str()));
    for (name, source, words) in overriding {
        if !KINDS.contains(&name) || Some(source) >= strongest {
            flags.insert(name.into(), words);
        }
    }
    flags.retain(|_, words| !words.is_empty());
    let parsed = parser
        .try_get_matches_from(flags.values().flatten())
        .and_then(|it| Ok((T::from_arg_matches(&it)?, flags)));
    parsed.map_err(|error| Flaw { at: 0, problem: error.kind().to_string() })
}

/// The command-line words that say what `value` says.
fn words(flag: &Arg, value: &DeValue<'_>) -> Result<Vec<OsString>, String> {
    let name = flag.get_long().unwrap_or_default();
    let word = |value: &DeValue<'_>| match value {
        DeValue::String(text) => Ok(format!("--{name}={text}").into()),
        DeValue::Integer(number) => Ok(format!("--{name}={number}").into()),
        _ => Err("must be a quoted string or a whole number".to_owned()),
    };
    let takes_bool = flag.get_value_names().is_some_and(|names| names == ["BOOL"]);
    match (flag.get_action(), value) {
        (ArgAction::SetTrue, DeValue::Boolean(true)) => Ok(vec![format!("--{name}").into()]),
        (ArgAction::SetTrue, DeValue::Boolean(false)) => Ok(Vec::new()),
        (_, DeValue::Boolean(on)) if takes_bool => Ok(vec![format!("--{name}={on}").into()]),
        (action, _) if takes_bool || matches!(action, ArgAction::SetTrue) => {
            Err("must be true or false".into())
        }
        (ArgAction::Append, DeValue::Array(items)) => {
            items.iter().map(|item| word(item.get_ref())).collect()
        }
        _ => Ok(vec![word(value)?]),
    }
}

/// The flags that the command line or the environment set, and the words that repeat them.
fn overrides<'a>(
    parser: &'a Command,
    given: &ArgMatches,
) -> Vec<(&'a str, ValueSource, Vec<OsString>)> {
    let repeat = |flag: &'a Arg| {
        let id = flag.get_id().as_str();
        let name = flag.get_long()?;
        let source =
            given.value_source(id).filter(|source| *source != ValueSource::DefaultValue)?;
        let words = match flag.get_action() {
            ArgAction::SetTrue if given.get_flag(id) => vec![format!("--{name}").into()],
            ArgAction::SetTrue => Vec::new(),
            _ => given
                .get_raw(id)?
                .map(|value| [format!("--{name}=").as_ref(), value].into_iter().collect())
                .collect(),
        };
        Some((name, source, words))
    };
    parser.get_arguments().filter_map(repeat).collect()
}

fn unknown(parser: &Command, name: &str) -> String {
    let refusal = parser.clone().try_get_matches_from([format!("--{name}")]).err();
    let similar =
        refusal.as_ref().and_then(|error| error.get(clap::error::ContextKind::SuggestedArg));
    match similar.map(ToString::to_string) {
        Some(similar) => {
            format!("is not a setting here; did you mean `{}`?", similar.trim_start_matches('-'))
        }
        None => "is not a setting here".into(),
    }
}
