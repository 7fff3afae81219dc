package Regent::Test::ProxySQL::Daemon;

use v5.26;
use warnings;
use experimental 'signatures';

# The stand-in's one process.

use IO::Async::Listener;
use IO::Async::Loop;
use IO::Socket::IP;
use Regent::Test::ProxySQL::Admin;
use Regent::Test::ProxySQL::Frontend;
use Regent::Test::ProxySQL::Monitor;
use Regent::Test::ProxySQL::Runtime;
use Regent::Test::ProxySQL::Session;
use Regent::Test::ProxySQL::Tables;
use Regent::Test::ProxySQL::Wire;

use Class::Tiny qw(directory admin_address address user password writer reader);

sub run ($self) {
    my $runtime = Regent::Test::ProxySQL::Runtime->new;
    my $tables  = Regent::Test::ProxySQL::Tables->new(runtime => $runtime, file => $self->directory . '/proxysql.db');
    my $admin   = sub () { Regent::Test::ProxySQL::Admin->new(tables => $tables) };
    my $session = sub () { Regent::Test::ProxySQL::Session->new(runtime => $runtime, %$self{qw(writer reader)}) };
    _listen($self->admin_address, $admin,   user => $self->user, password => $self->password);
    _listen($self->address,       $session, user => 'app',       password => 'app');
    return Regent::Test::ProxySQL::Monitor->new(runtime => $runtime)->run->get;
}

sub _listen ($address, $new_handler, %account) {
    my $socket = IO::Socket::IP->new(LocalAddr => $address, Listen => 128, ReuseAddr => 1) or die "$address: $@";
    my $accept = sub ($, $client) {
        my $wire = Regent::Test::ProxySQL::Wire->new(socket => $client);
        Regent::Test::ProxySQL::Frontend->new(wire => $wire, handler => $new_handler->(), %account)->serve->retain;
    };
    return IO::Async::Loop->new->add(IO::Async::Listener->new(handle => $socket, on_accept => $accept));
}

1;
