//! Builds the host's ssh command for one remote, from the user's own settings, and asks it where it would connect.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::service::Service;
use super::url::SshUrl;
use crate::api::{self, Destination, Error, Host, Result};
use crate::gate::RequestContext;
use crate::util::program;
use crate::workspace::remotes::Remote;

/// The variables of a client's environment that choose its ssh.
pub const VARIABLES: [&str; 2] = ["GIT_SSH_COMMAND", "GIT_SSH"];
/// The characters that are percent-encoded in a user's name.
pub const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const SSH_PORT: u16 = 22;
const SETTINGS_TIMEOUT: Duration = Duration::from_secs(20);
/// With these, OpenSSH asks nothing, trusts no new host, forwards nothing, and leaves no process behind.
const OPENSSH_OPTIONS: &str = "-oBatchMode=yes -oStrictHostKeyChecking=yes -oForwardAgent=no -oForwardX11=no \
    -oClearAllForwardings=yes -oTunnel=no -oPermitLocalCommand=no -oRemoteCommand=none -oControlMaster=no \
    -oConnectTimeout=20 -oSendEnv=GIT_PROTOCOL";
/// The lines of `ssh -G` which show that no option of the user's has overridden those above.
const REQUIRED_SETTINGS: [&str; 4] =
    ["batchmode yes", "stricthostkeychecking true", "forwardagent no", "clearallforwardings yes"];

/// Says which options a program takes, as git's `ssh.variant` does.
#[derive(Clone, Copy, PartialEq)]
enum Variant {
    OpenSsh,
    Plink,
    Simple,
}

/// The user's ssh, aimed at one repository.
#[derive(Clone)]
pub struct SshProgram {
    pub url: SshUrl,
    /// A line of shell, to which the arguments are added.
    line: String,
    variant: Variant,
    variables: Vec<(&'static str, OsString)>,
    home: PathBuf,
}

/// A repository's server, once the user's aliases have been resolved.
pub struct SshServer {
    pub program: SshProgram,
    pub to: Destination,
    user: Option<String>,
}

impl SshServer {
    /// Returns the start of the URL that the user is shown.
    pub fn origin(&self) -> String {
        let user = self.user.as_ref().map(|user| format!("{}@", utf8_percent_encode(user, ENCODED)));
        format!("ssh://{}{}", user.unwrap_or_default(), self.to)
    }
}

impl SshProgram {
    pub fn new(url: SshUrl, remote: &Remote, context: &RequestContext) -> Self {
        let caller = context.caller();
        let line = (caller.variable("GIT_SSH_COMMAND").map(String::from))
            .or_else(|| remote.ssh_command.clone())
            .or_else(|| caller.variable("GIT_SSH").map(shell_quoted))
            .unwrap_or_else(|| "ssh".into());
        let (first_word, rest) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        let name = first_word.trim_matches(['\'', '"']).rsplit('/').next().unwrap_or_default();
        let variant = match remote.ssh_variant.as_deref().filter(|variant| *variant != "auto") {
            Some("simple") => Variant::Simple,
            Some("plink" | "putty" | "tortoiseplink") => Variant::Plink,
            None if name == "plink" => Variant::Plink,
            _ => Variant::OpenSsh,
        };
        let line = match variant {
            // OpenSSH takes the first value of an option, so these go before the user's own where that is possible.
            Variant::OpenSsh if name == "ssh" && !first_word.contains('=') => {
                format!("{first_word} {OPENSSH_OPTIONS} {rest} -a -x -T")
            }
            Variant::OpenSsh => format!("{} {OPENSSH_OPTIONS} -a -x -T", line.trim()),
            Variant::Plink => format!("{} -batch -a -x -T", line.trim()),
            Variant::Simple => line.trim().into(),
        };
        let path = std::env::join_paths(caller.path_outside(&context.project)).ok();
        let path = path.filter(|path| !path.is_empty()).unwrap_or_else(|| DEFAULT_PATH.into());
        let inherited = ["USER", "SSH_AUTH_SOCK", "XDG_CONFIG_HOME", "GNUPGHOME"].into_iter();
        let inherited = inherited.filter_map(|name| Some((name, caller.variable(name)?.into())));
        let variables = inherited.chain([("PATH", path)]).collect();
        Self { url, line, variant, variables, home: caller.home.clone() }
    }

    /// Finds the host, the port and the user that ssh would use. Nothing is sent to the server.
    pub async fn resolve(&self) -> Result<SshServer> {
        let settings = if self.variant == Variant::OpenSsh { self.settings().await? } else { String::new() };
        let value = |key: &str| settings.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
        let name = value("hostname").unwrap_or(&self.url.host);
        let host = name.parse().map(Host::Address).or_else(|_| name.parse()).map_err(Error::invalid)?;
        let port = value("port").and_then(|port| port.parse().ok()).or(self.url.port).unwrap_or(SSH_PORT);
        let user = value("user").map(String::from).or_else(|| self.url.user.clone());
        Ok(SshServer { program: self.clone(), to: Destination { host, port }, user })
    }

    /// Returns OpenSSH's settings for the remote, once they are seen to have the restrictions.
    async fn settings(&self) -> Result<String> {
        let unusable = |cause: &str| {
            Error::unavailable(format!(
                "the host's ssh cannot be used: {}. The user must install OpenSSH, or correct its settings or git's core.sshCommand and ssh.variant",
                api::printable(&api::abridged(cause.trim(), 600))
            ))
        };
        let output = program::output_async(self.base(&["-G"])?.stdin(Stdio::null()), SETTINGS_TIMEOUT).await;
        let output = output.map_err(|error| unusable(&error.to_string()))?;
        if !output.status.success() {
            return Err(unusable(&format!(
                "{} ({})",
                String::from_utf8_lossy(&output.stderr).trim(),
                output.status
            )));
        }
        let settings = String::from_utf8_lossy(&output.stdout).into_owned();
        match REQUIRED_SETTINGS.iter().find(|required| !settings.lines().any(|line| line == **required)) {
            Some(lacking) => Err(unusable(&format!("its command overrides the setting `{lacking}`"))),
            None => Ok(settings),
        }
    }

    /// Returns the command that runs one of git's two services on the repository.
    pub fn command(&self, service: Service) -> Result<Command> {
        let mut command = self.base(&[])?;
        command.arg(format!("{} {}", service.command(), shell_quoted(&self.url.path)));
        Ok(command)
    }

    /// The command runs in the user's home, and not in the project, whose files an agent may have changed.
    fn base(&self, options: &[&str]) -> Result<Command> {
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(format!("{} \"$@\"", self.line)).arg("ssh").args(options);
        if let Some(port) = self.url.port {
            let option = match self.variant {
                Variant::OpenSsh => "-p",
                Variant::Plink => "-P",
                Variant::Simple => {
                    return Err(Error::invalid(
                        "the remote has a port, and the host's ssh.variant `simple` takes none. The user must change one of them",
                    ));
                }
            };
            command.arg(option).arg(port.to_string());
        }
        command.arg(self.url.login()).env_clear().envs(self.variables.iter().cloned());
        command.env("HOME", &self.home).current_dir(&self.home);
        Ok(command)
    }
}

/// Quotes text as git does, which is the only form that `git-shell` reads.
fn shell_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''").replace('!', r"'\!'"))
}
