//! Channels and inboxes, with the streams, metadata and grants that Pombo's clients give them.

use std::time::Duration;

use pombal_proto::{Address, SigningKey};
use serde_json::{Value, json};

use crate::{Account, Permission, Provider, Sdk, Testbed, publisher::now};

/// How long one payment to a [`Mode::Paid`] gate lasts.
pub const SUBSCRIPTION: Duration = Duration::from_secs(30 * 24 * 3600);

/// What a [`Mode::Token`] gate asks its members to hold.
const MIN_BALANCE: u64 = 100;

const STORAGE_DAYS: u32 = 180;

/// How the registry spells the public.
const EVERYONE: &str = "0x0000000000000000000000000000000000000000";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Open,
    /// Encrypted under a password, which a provider never sees.
    Protected,
    /// Open, but only the owner writes in the conversation.
    ReadOnly,
    /// Members publish as the gate, and sign with their own keys.
    Visible(Mode),
    VisibleReadOnly(Mode),
    /// Members publish with keys that they all share.
    Sealed(Mode),
    Inbox,
}

/// Whom a gate admits, besides its owner and moderators. In the contract's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Closed,
    Token,
    Nft,
    Paid,
}

/// A stream's part in its channel. The number ends its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Messages = 1,
    Ephemeral = 2,
    Admin = 3,
    Keys = 4,
    Interactions = 5,
}

/// An unlisted channel, or an inbox.
pub struct Channel {
    pub kind: Kind,
    pub owner: Account,
    gate: Option<Gate>,
    /// The publish key and the interactions key of a Sealed channel.
    shared_keys: Option<[Account; 2]>,
    /// The part of each stream's path before its role.
    path: String,
    sdk: Sdk,
    stream_registry: String,
    storage_registry: String,
}

pub struct Gate {
    address: String,
    mode: Mode,
    token: String,
    owner: Account,
    sdk: Sdk,
}

impl Kind {
    fn mode(self) -> Option<Mode> {
        match self {
            Kind::Visible(mode) | Kind::VisibleReadOnly(mode) | Kind::Sealed(mode) => Some(mode),
            Kind::Open | Kind::Protected | Kind::ReadOnly | Kind::Inbox => None,
        }
    }

    fn is_read_only(self) -> bool {
        matches!(self, Kind::ReadOnly | Kind::VisibleReadOnly(_))
    }

    fn is_sealed(self) -> bool {
        matches!(self, Kind::Sealed(_))
    }

    fn roles(self) -> &'static [Role] {
        use Role::*;
        match self {
            Kind::Inbox => &[Messages, Ephemeral],
            Kind::Open | Kind::Protected | Kind::ReadOnly => &[Messages, Ephemeral, Admin, Interactions],
            _ => &[Messages, Ephemeral, Admin, Keys, Interactions],
        }
    }

    pub fn stored_roles(self) -> impl Iterator<Item = Role> {
        self.roles().iter().copied().filter(|&role| role != Role::Ephemeral)
    }

    pub fn partitions(self, role: Role) -> u32 {
        match role {
            Role::Messages if self == Kind::Inbox => 13,
            Role::Messages => 12,
            Role::Keys => 4,
            Role::Ephemeral | Role::Admin | Role::Interactions => 3,
        }
    }
}

impl Channel {
    /// A new channel that every running member of `provider` knows to be assigned.
    pub async fn stored_by(testbed: &Testbed, provider: &Provider, owner: &Account, kind: Kind) -> Channel {
        let channel = Channel::create(testbed, owner, kind).await;
        channel.assign(provider).await;
        channel.wait_until_assigned(provider).await;
        channel
    }

    /// Deploys the gate, if the kind has one, and creates the streams. An owner can have only one inbox.
    pub async fn create(testbed: &Testbed, owner: &Account, kind: Kind) -> Channel {
        let sdk = &testbed.sdk;
        let channel = Channel {
            kind,
            owner: owner.clone(),
            gate: match kind.mode() {
                Some(mode) => Some(Gate::deploy(sdk, owner, kind, mode).await),
                None => None,
            },
            shared_keys: match kind {
                Kind::Sealed(_) => Some([sdk.new_account().await, sdk.new_account().await]),
                _ => None,
            },
            path: match kind {
                Kind::Inbox => "/Pombo-DM".to_owned(),
                _ => format!("/{}", hex::encode(rand::random::<[u8; 8]>())),
            },
            sdk: sdk.clone(),
            stream_registry: testbed.registries.streams.clone(),
            storage_registry: testbed.registries.storage.clone(),
        };
        for &role in kind.roles() {
            let creation = json!([channel.path(role), channel.metadata(role, STORAGE_DAYS)]);
            channel.tell_registry("createStream(string,string)", creation).await;
            let (readers, writers) = channel.grantees(role);
            for (user, permission) in [(readers, Permission::Subscribe), (writers, Permission::Publish)] {
                if let Some(user) = user {
                    channel.grant(role, user, permission).await;
                }
            }
        }
        channel
    }

    /// The id of one of its streams.
    pub fn stream(&self, role: Role) -> String {
        format!("{}{}", self.owner.address, self.path(role))
    }

    fn path(&self, role: Role) -> String {
        format!("{}-{}", self.path, role as u8)
    }

    pub fn is_gated(&self) -> bool {
        self.gate.is_some()
    }

    pub fn gate(&self) -> &Gate {
        self.gate.as_ref().expect("this kind of channel has no gate")
    }

    /// The key that all members sign with on this stream, if they share one.
    pub fn shared_key(&self, role: Role) -> Option<SigningKey> {
        self.shared_account(role).map(Account::signing_key)
    }

    fn shared_account(&self, role: Role) -> Option<&Account> {
        let [publish, interactions] = self.shared_keys.as_ref()?;
        match role {
            Role::Messages => Some(publish),
            Role::Ephemeral | Role::Interactions => Some(interactions),
            Role::Admin | Role::Keys => None,
        }
    }

    /// Only the transactions.
    pub async fn assign(&self, provider: &Provider) {
        for role in self.kind.stored_roles() {
            let pair = json!([self.stream(role), provider.address()]);
            self.sdk.transact(&self.owner, &self.storage_registry, "addStorageNode(string,address)", pair).await;
        }
    }

    pub async fn wait_until_assigned(&self, provider: &Provider) {
        for member in provider.running() {
            for role in self.kind.stored_roles() {
                member.wait_until_assigned(&self.stream(role), 0).await;
            }
        }
    }

    pub async fn set_storage_days(&self, role: Role, days: u32) {
        let update = json!([self.stream(role), self.metadata(role, days)]);
        self.tell_registry("updateStreamMetadata(string,string)", update).await;
    }

    async fn tell_registry(&self, signature: &str, args: Value) {
        self.sdk.transact(&self.owner, &self.stream_registry, signature, args).await;
    }

    async fn grant(&self, role: Role, user: &str, permission: Permission) {
        let number = match permission {
            Permission::Publish => 2,
            Permission::Subscribe => 3,
        };
        self.tell_registry("grantPermission(string,address,uint8)", json!([self.stream(role), user, number])).await;
    }

    /// Who may subscribe and who may publish, besides the owner.
    fn grantees(&self, role: Role) -> (Option<&str>, Option<&str>) {
        let audience = self.gate.as_ref().map_or(EVERYONE, |gate| &gate.address);
        let writers = match (self.kind, role) {
            (_, Role::Admin) | (Kind::ReadOnly, Role::Messages) => None,
            _ => Some(self.shared_account(role).map_or(audience, |account| &account.address)),
        };
        ((self.kind != Kind::Inbox).then_some(audience), writers)
    }

    /// Pombo's own data is a second JSON document, held as a string.
    fn metadata(&self, role: Role, storage_days: u32) -> String {
        let messages = self.stream(Role::Messages);
        let mut pombo = match role {
            Role::Messages => self.description(),
            Role::Ephemeral => json!({ "ln": messages }),
            Role::Admin => json!({ "ln": messages, "k": "admin" }),
            Role::Keys => json!({ "ln": messages, "k": "keys" }),
            Role::Interactions => json!({ "ln": messages, "k": "interactions" }),
        };
        pombo["a"] = "pombo".into();
        pombo["v"] = "1".into();
        let mut metadata = json!({ "partitions": self.kind.partitions(role), "description": pombo.to_string() });
        if role != Role::Ephemeral {
            metadata["storageDays"] = storage_days.into();
        }
        metadata.to_string()
    }

    fn description(&self) -> Value {
        let kind = match self.kind {
            // The key is the curve's generator: well-formed, and no test encrypts to it.
            Kind::Inbox => {
                let key = "0x0279be667ef9dcbbac55a06295ce870b07029bfcdb2dce28d959f2815b16f81798";
                return json!({ "t": "dm-inbox", "pk": key });
            }
            Kind::Open | Kind::ReadOnly => "public",
            Kind::Protected => "password",
            Kind::Visible(_) | Kind::VisibleReadOnly(_) | Kind::Sealed(_) => "gated",
        };
        let mut description =
            json!({ "n": null, "t": kind, "e": "hidden", "r": self.kind.is_read_only(), "ts": now() });
        if let Some(gate) = &self.gate {
            description["g"] = gate.address.as_str().into();
        }
        if self.kind.is_sealed() {
            description["m"] = 1.into();
        }
        description
    }
}

impl Gate {
    async fn deploy(sdk: &Sdk, owner: &Account, kind: Kind, mode: Mode) -> Gate {
        let token = match mode {
            Mode::Token | Mode::Nft => sdk.deploy(owner, "Token", json!([])).await,
            Mode::Closed | Mode::Paid => Address([0; 20]).to_string(),
        };
        let args = json!([mode as u8, kind.is_read_only(), u8::from(kind.is_sealed()), token, MIN_BALANCE]);
        Gate { address: sdk.deploy(owner, "Gate", args).await, mode, token, owner: owner.clone(), sdk: sdk.clone() }
    }

    pub fn address(&self) -> Address {
        self.address.parse().expect("the driver returns an address")
    }

    /// Does the least that the mode asks for: a place on the list, just enough tokens, or one payment.
    pub async fn admit(&self, user: &Account) {
        let mint = async |amount: u64| {
            self.sdk.transact(user, &self.token, "mint(address,uint256)", json!([user.address, amount])).await;
        };
        match self.mode {
            Mode::Closed => self.set("setAllowed", user, true).await,
            Mode::Token => mint(MIN_BALANCE).await,
            Mode::Nft => mint(1).await,
            Mode::Paid => self.sdk.transact(user, &self.address, "subscribe()", json!([])).await,
        }
    }

    /// The gate itself takes no part in this, and logs nothing.
    pub async fn sell_one_token(&self, seller: &Account, buyer: &Account) {
        self.sdk.transact(seller, &self.token, "transfer(address,uint256)", json!([buyer.address, 1])).await;
    }

    pub async fn set_moderator(&self, user: &Account, is_moderator: bool) {
        self.set("setModerator", user, is_moderator).await;
    }

    pub async fn set_banned(&self, user: &Account, is_banned: bool) {
        self.set("setBanned", user, is_banned).await;
    }

    async fn set(&self, setter: &str, user: &Account, value: bool) {
        let signature = format!("{setter}(address,bool)");
        self.sdk.transact(&self.owner, &self.address, &signature, json!([user.address, value])).await;
    }
}
