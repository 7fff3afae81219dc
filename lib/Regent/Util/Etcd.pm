package Regent::Util::Etcd;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# etcd's v3 API, through its JSON gateway.

use MIME::Base64 qw(decode_base64 encode_base64);
use Regent::Util::Error 'fail';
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

async sub call ($self, $method, %body) {
    my $user = $self->config->get('etcd_user');
    my $reply;
    for my $attempt (1, 2) {
        $self->{token} //= (
            await $self->_post('auth/authenticate', { name => $user, password => $self->config->get('etcd_password') }))
            ->{token}
            if $user;
        $reply = await $self->_post($method, \%body, $self->{token} ? (Authorization => $self->{token}) : ());
        return $reply if !$reply->{error};
        last          if !delete $self->{token};    # it may have expired
    }
    return fail(unreachable => 'etcd refuses: '
            . (ref $reply->{error} ? $reply->{error}{message} : $reply->{error})
            . '. Check etcd_user and etcd_password');
}

async sub _post ($self, $method, $body, @headers) {
    my $response = await $self->http->request(POST => "/v3/$method", $body, @headers);
    return eval { from_json($response->content) } // { error => $response->status_line };
}

sub _key ($self, $name) { return _encoded($self->key($name)) }

sub _encoded ($bytes) { return encode_base64($bytes, '') }

1;
