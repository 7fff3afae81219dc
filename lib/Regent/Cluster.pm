package Regent::Cluster;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Everything that belongs to one cluster: its config, servers, helpers, lock, routes, log and stored state.

use List::Util qw(first max);
use Regent::Act::Lock;
use Regent::Config::Policy;
use Regent::Node;
use Regent::Observe::Snapshot;
use Regent::Route;
use Regent::Server;
use Regent::State::Alerts;
use Regent::State::History;
use Regent::State::Learning;
use Regent::State::Memory;
use Regent::State::Store;
use Regent::State::Watch;
use Regent::Util::Async 'settle_all';
use Regent::Util::Log;
use Path::Tiny 'path';
use Scalar::Util 'weaken';

use Class::Tiny qw(config learned_password latest_snapshot), {
    policy    => sub { {} },
    rehearsed => sub { {} },
    log       => sub ($self) { Regent::Util::Log->new(silent => 1) },
    store     => sub ($self) { Regent::State::Store->new(directory => $self->config->state_directory) },
    memory    => sub ($self) { Regent::State::Memory->new(store => $self->store) },
    watch     => sub ($self) { Regent::State::Watch->new(config => $self->config, memory => $self->memory) },
    learning  => sub ($self) {
        Regent::State::Learning->new(map { $_ => $self->$_ } qw(memory watch policy));
    },
    lock   => sub ($self) { Regent::Act::Lock->new(servers => $self->server_list) },
    alerts => sub ($self) {
        weaken $self;
        my $deliver = sub ($message) { $self->policy->{observe} ? Future->done : $self->routes->alert($message) };
        Regent::State::Alerts->new(deliver => $deliver, map { $_ => $self->$_ } qw(name memory log));
    },
    routes     => sub ($self) { Regent::Route->for_cluster($self) },
    new_server => sub {
        my $token = 'regent_' . random_token();
        sub ($config) { Regent::Server->new(config => $config, token => $token) };
    },
    new_node => sub {
        sub ($config) { Regent::Node->new(config => $config) }
    },
    server_list => sub ($self) { [map { $self->new_server->($_) } $self->config->servers->@*] },
    nodes       => sub ($self) {
        +{ map { $_->{id} => $self->new_node->($_) } $self->config->servers->@* };
    },
    binlog_nodes => sub ($self) { [map { Regent::Node->new(config => $_) } $self->config->binlog_servers->@*] },
};

sub BUILD ($self, $) { return Regent::Config::Policy::complete($self->policy) }

sub random_token () {
    read path('/dev/urandom')->openr_raw, my $bytes, 10 or die "cannot read /dev/urandom: $!\n";
    return unpack 'H*', $bytes;
}

sub name    ($self)      { return $self->config->name }
sub servers ($self)      { return $self->server_list->@* }
sub node    ($self, $id) { return $self->nodes->{$id} // $self->{former_nodes}{$id} }

async sub snapshot ($self, %options) {
    return $self->latest_snapshot(await Regent::Observe::Snapshot->take($self, %options));
}

# Work that began before a server was removed may still ask for it.
sub server ($self, $id) { return $self->member($id) // $self->{former_servers}{$id} }

sub member ($self, $id) {
    return first { $_->id eq $id } $self->servers;
}

# Takes the members of $config at once. The others keep their connections, so no lock, guard or evidence lapses.
sub change_members ($self, $config) {
    my @configs   = $config->servers->@*;
    my %is_member = map { $_->{id} => 1 } @configs;
    for my $id (grep { !$is_member{$_} } keys $self->nodes->%*) {
        ($self->{former_servers}{$id} = $self->member($id))->disconnect;
        ($self->{former_nodes}{$id}   = delete $self->nodes->{$id})->stop;
    }
    $self->server_list->@* = map { $self->member($_->{id}) // $self->new_server->($_) } @configs;
    $self->nodes->{ $_->{id} } //= $self->new_node->($_) for @configs;
    $self->latest_snapshot(undef);
    return $self->config->%* = %$config;
}

# For looking at the cluster as it would be with other members. It takes no lock, and must be shut down.
sub trial ($self, $config) {
    return ref($self)->new(config => $config, map { $_ => $self->$_ } qw(store memory new_server new_node));
}

sub all_nodes ($self) { return (values $self->nodes->%*, $self->binlog_nodes->@*) }

sub start_nodes ($self) {
    return settle_all(map { $_->start } $self->all_nodes);
}

sub history        ($self)      { return Regent::State::History->new(store => $self->store, log => $self->log) }
sub past_operation ($self, $id) { return $self->history->find($id) }

# The highest promotion number that this manager or any helper knows of.
sub number ($self) {
    return max $self->memory->data->{number}, map { $_->highest_number } values $self->nodes->%*;
}

# Without a text, the problem is over. See Regent::Config::Alerts for the topics.
sub alert ($self, $topic, $text, $severity = undef) {
    $text ? $self->alerts->raise($topic, $text, $severity) : $self->alerts->clear($topic);
    return;
}

sub shut_down ($self) {
    $self->lock->release;
    $self->alerts->stop;
    $_->stop for $self->all_nodes;
    return;
}

1;
