//! Who commands run as: an image's `USER`, looked up in that image's own account files.

use std::io;

use serde::{Deserialize, Serialize};

/// The name of a user that the image does not list, and the home of one that has none.
pub const NAME: &str = "agent";
pub const HOME: &str = "/home/agent";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// The further groups that list the user as a member.
    pub groups: Vec<u32>,
    pub home: String,
}

impl Account {
    /// Looks up a user in the text of /etc/passwd and /etc/group. `wanted` is `user` or `user:group`, by name or by
    /// number, and means root if it is empty. `home` is the image's `HOME`, if it sets one.
    pub fn find(wanted: &str, home: Option<&str>, passwd: &str, group: &str) -> io::Result<Self> {
        let unknown = |kind, name| io::Error::other(format!("the image has no {kind} {name:?}"));
        let (user, wanted_group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if matches!(user, "" | "root") { "0" } else { user };
        let listed = records(passwd).find(|[name, _, uid, ..]| [*name, *uid].contains(&user));
        let [name, _, uid, gid, _, listed_home] = listed.unwrap_or(match user {
            "0" => ["root", "", user, "0", "", "/root"],
            _ => [NAME, "", user, "0", "", HOME],
        });
        let gid = match wanted_group {
            "" => gid,
            wanted => records(group).find(|[name, ..]| *name == wanted).map_or(wanted, |[_, _, gid, ..]| gid),
        };
        let groups = records(group).filter(|[_, _, _, members, ..]| members.split(',').any(|is| is == name));
        // A home that is the root, or a dead end on purpose, cannot hold a tool's settings.
        let is_usable =
            |home: &&str| home.starts_with('/') && !["/", "/nonexistent", "/dev/null"].contains(home);
        Ok(Self {
            name: name.into(),
            uid: id(uid).ok_or_else(|| unknown("user", user))?,
            gid: id(gid).ok_or_else(|| unknown("group", wanted_group))?,
            groups: groups.filter_map(|[_, _, gid, ..]| id(gid)).collect(),
            home: home.into_iter().chain([listed_home]).find(is_usable).unwrap_or(HOME).into(),
        })
    }

    pub fn variables(&self) -> [(String, String); 3] {
        [("HOME", &self.home), ("USER", &self.name), ("LOGNAME", &self.name)]
            .map(|(name, value)| (name.into(), value.clone()))
    }

    /// Returns the line that `passwd` lacks, if the image gave a bare number. Git and `whoami` need such a line.
    pub fn missing_from(&self, passwd: &str) -> Option<String> {
        let Self { name, uid, gid, home, .. } = self;
        let is_listed = records(passwd).any(|[_, _, listed, ..]| id(listed) == Some(*uid));
        let start = if passwd.is_empty() || passwd.ends_with('\n') { "" } else { "\n" };
        (!is_listed).then(|| format!("{start}{name}:x:{uid}:{gid}::{home}:/bin/sh\n"))
    }
}

/// Parses a user or group id. The highest number is refused, because to the kernel it means "leave it as it is".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn records(file: &str) -> impl Iterator<Item = [&str; 6]> {
    file.lines().map(|line| {
        let mut fields = line.split(':');
        std::array::from_fn(|_| fields.next().unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PASSWD: &str =
        "root:x:0:0::/root:/bin/sh\nnode:x:1000:1001::/home/node:/bin/sh\nnobody:x:65534:65534::/:";
    const GROUP: &str = "root:x:0:\nstaff:x:50:other,node\n";

    #[test]
    fn every_form_of_user_is_understood() {
        let cases = [
            ("", "root 0:0 [] /root"),
            ("node", "node 1000:1001 [50] /home/node"),
            ("1000:staff", "node 1000:50 [50] /home/node"),
            ("4321:7", "agent 4321:7 [] /home/agent"),
            ("nobody", "nobody 65534:65534 [] /home/agent"),
        ];
        for (wanted, expected) in cases {
            let Account { name, uid, gid, groups, home } =
                Account::find(wanted, None, PASSWD, GROUP).unwrap();
            assert_eq!(format!("{name} {uid}:{gid} {groups:?} {home}"), expected);
        }
        assert_eq!(Account::find("root", Some("/data"), "", "").unwrap().home, "/data");
        for unknown in ["ghost", "node:ghosts", "4294967295"] {
            assert!(Account::find(unknown, None, PASSWD, GROUP).is_err(), "{unknown}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_account_is_listed_once_its_line_is_added(wanted in "[0-9]{1,2}", passwd in "[a0-9:/\n]{0,40}") {
            if let Ok(account) = Account::find(&wanted, None, &passwd, "") {
                let mended = passwd.clone() + &account.missing_from(&passwd).unwrap_or_default();
                prop_assert_eq!(account.missing_from(&mended), None);
                prop_assert!(account.home.starts_with('/'));
            }
        }
    }
}
