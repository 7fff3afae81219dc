package Regent::Test::ProxySQL::Frontend;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# A client's connection to either port: the login, and then commands, which `handler` answers.

use Regent::Test::ProxySQL::Packet
    qw(CAPABILITIES COM_INIT_DB COM_PING COM_QUERY COM_QUIT NATIVE_PASSWORD UTF8 WITH_SCHEMA
    error_packet ok_packet scramble);

use Class::Tiny qw(wire handler user password);

sub serve ($self) {
    return $self->_converse->on_fail(sub ($error, $kind = '', @) { warn $error if $kind ne 'lost' })->on_ready(sub (@) {
        $self->handler->finish;
        $self->wire->close;
    });
}

async sub _converse ($self) {
    return if !await $self->_log_in;
    until ($self->handler->is_broken) {
        my ($command, $argument) = unpack 'a a*', await $self->wire->receive;
        last if $command eq COM_QUIT;
        $self->wire->send(await $self->_answer($command, $argument));
    }
    return;
}

async sub _answer ($self, $command, $argument) {
    my $handler = $self->handler;
    return await $handler->query($argument, $self->wire) if $command eq COM_QUERY;
    $handler->schema($argument)                          if $command eq COM_INIT_DB;
    return ok_packet($handler->status)                   if $command eq COM_INIT_DB || $command eq COM_PING;
    return error_packet(1045, 28_000, 'Command not supported');
}

async sub _log_in ($self) {
    my $wire = $self->wire;
    my $salt = join '', map { chr 33 + rand 90 } 1 .. 20;
    $wire->send(_greeting($salt));
    my ($flags, $user, $proof, $rest) = unpack 'V x28 Z* C/a a*', await $wire->receive;
    my ($schema, $plugin) = $flags & WITH_SCHEMA ? unpack('Z* Z*', $rest) : ('', unpack 'Z*', $rest);
    if ($plugin ne NATIVE_PASSWORD) {
        $wire->send(pack 'C Z* Z*', 0xfe, NATIVE_PASSWORD, $salt);
        $proof = await $wire->receive;
    }
    my $is_known = $user eq $self->user && $proof eq scramble(NATIVE_PASSWORD, $self->password, $salt);
    $self->handler->schema($schema);
    $wire->send($is_known ? ok_packet($self->handler->status) : $self->_denial($user, $proof));
    return $is_known;
}

sub _greeting ($salt) {
    state $connections = 0;
    my $flags = CAPABILITIES | WITH_SCHEMA;
    return pack 'C Z* V a8 x v C v v C x10 Z* Z*', 10, '5.5.30', ++$connections, $salt, $flags & 0xffff, UTF8, 2,
        $flags >> 16, 21, substr($salt, 8), NATIVE_PASSWORD;
}

sub _denial ($self, $user, $proof) {
    my $text = sprintf q{ProxySQL Error: Access denied for user '%s'@'%s' (using password: %s)},
        $user, $self->wire->socket->peerhost // '', length $proof ? 'YES' : 'NO';
    return error_packet(1045, 28_000, $text);
}

1;
