package Regent::Util::Etcd;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# etcd's v3 API, through its JSON gateway. It keeps no watch and reads no past revision, so compaction cannot hurt it.

use MIME::Base64        qw(decode_base64 encode_base64);
use Regent::Util::Error qw(error_code fail);
use Regent::Util::Http;
use Regent::Util::Json 'from_json';

use Class::Tiny qw(urls config), {
    http => sub ($self) {
        Regent::Util::Http->new(
            name    => 'etcd',
            urls    => Regent::Util::Http::split_urls($self->urls),
            seconds => 1,
            tls     => { map { $_ => $self->config->get("etcd_$_") } qw(ca cert key) }
        );
    },
};

sub key ($self, $name) { return join '/', $self->config->get('etcd_prefix'), $self->config->name, $name }

# Parts of a transaction.
sub put ($self, $name, $value, $lease = 0) {
    return { request_put => { key => $self->_key($name), value => _encoded($value), lease => "$lease" } };
}
sub remove ($self, $name) { return { request_delete_range => { key => $self->_key($name) } } }

sub holds ($self, $name, $value) {
    return { key => $self->_key($name), target => 'VALUE', result => 'EQUAL', value => _encoded($value) };
}

sub unchanged ($self, $name, $revision) {
    return { key => $self->_key($name), target => 'MOD', result => 'EQUAL', mod_revision => "$revision" };
}

# Resolves to whether the conditions held, and so the changes were made.
async sub transact ($self, $conditions, @changes) {
    return !!(await $self->call('kv/txn', compare => $conditions, success => \@changes))->{succeeded};
}

# Resolves to { rest of the name => { value, revision } }.
async sub list ($self, $prefix, %options) {
    my $start = $self->key($prefix);
    my $reply = await $self->call('kv/range', key => _encoded($start), range_end => _encoded("$start\xff"), %options);
    return {
        map {
            substr(decode_base64($_->{key}), length $start) =>
                { value => decode_base64($_->{value} // ''), revision => $_->{mod_revision} }
        } ($reply->{kvs} // [])->@*
    };
}

# Releases differ in how they reject a token, and some just hang up, so any failure leads to a new login.
async sub call ($self, $method, %body) {
    return await $self->_post($method, \%body) if !$self->config->get('etcd_user');
    my $error;
    for my $attempt (1, 2) {
        my $login = $self->_login;
        my $token = await $login->without_cancel;
        my $reply = eval { await $self->_post($method, \%body, $token ? (Authorization => $token) : ()) };
        return $reply if $reply;
        $error = $@;
        delete $self->{login} if ($self->{login} // 0) == $login;

        # A write that is repeated this late could overtake a newer one.
        last if error_code($error) eq 'timeout';
    }
    die $error;
}

# Calls that come together share one login.
sub _login ($self) {
    delete $self->{login} if $self->{login} && $self->{login}->is_failed;
    return $self->{login} //= $self->_new_token;
}

# Resolves to '' if etcd asks for no account.
async sub _new_token ($self) {
    my %account = (name => $self->config->get('etcd_user'), password => $self->config->get('etcd_password'));
    my $reply   = eval { await $self->_post('auth/authenticate', \%account) };
    return $reply->{token} if $reply;
    die $@                 if $@ !~ /authentication is not enabled/;
    return '';
}

# Empty fields are left out of an answer, so a refusal that passed for one would read as "there is no such key".
async sub _post ($self, $method, $body, @headers) {
    my $response = await $self->http->request(POST => "/v3/$method", $body, @headers);
    my $decoded  = eval { from_json($response->content) };
    my $reply    = ref $decoded eq 'HASH' ? $decoded : {};
    return $reply if $response->is_success && !$reply->{error} && ($reply->{header} || $reply->{result});

    my $reason = _reason_in($reply) // 'the reply is not one of etcd (' . $response->status_line . ')';
    return fail(unreachable => "etcd refuses: $reason" . _remedy_for($reason));
}

# From 3.6 on there is only `message`. In a stream, it lies inside `error`.
sub _reason_in ($reply) {
    return $reply->{error}{message} if ref $reply->{error} eq 'HASH';
    return $reply->{message} // $reply->{error};
}

sub _remedy_for ($reason) {
    return '. Make room with etcdctl: compact, defrag, and alarm disarm' if $reason =~ /space exceeded/;
    return '. Check etcd_user and etcd_password'                         if $reason =~ /auth|user|permission/;
    return '';
}

sub _key ($self, $name) { return _encoded($self->key($name)) }

sub _encoded ($bytes) { return encode_base64($bytes, '') }

1;
