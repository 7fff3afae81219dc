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
use Regent::State::History;
use Regent::State::Learning;
use Regent::State::Memory;
use Regent::State::Store;
use Regent::State::Watch;
use Regent::Util::Async qw(background settle_all);
use Regent::Util::Log;
use Path::Tiny 'path';

use Class::Tiny qw(config learned_password latest_snapshot), {
    policy    => sub { {} },
    rehearsed => sub { {} },
    log       => sub ($self) { Regent::Util::Log->new(silent => 1) },
    store     => sub ($self) { Regent::State::Store->new(directory => $self->config->state_directory) },
    memory    => sub ($self) { Regent::State::Memory->new(store => $self->store) },
    watch     => sub ($self) { Regent::State::Watch->new(config => $self->config) },
    learning  => sub ($self) {
        Regent::State::Learning->new(map { $_ => $self->$_ } qw(memory watch policy));
    },
    lock        => sub ($self) { Regent::Act::Lock->new(servers => $self->server_list) },
    routes      => sub ($self) { Regent::Route->for_cluster($self) },
    server_list => sub ($self) {
        my $token = 'regent_' . random_token();
        [map { Regent::Server->new(config => $_, token => $token) } $self->config->servers->@*];
    },
    nodes => sub ($self) {
        +{ map { $_->{id} => Regent::Node->new(config => $_) } $self->config->servers->@* };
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
sub node    ($self, $id) { return $self->nodes->{$id} }

async sub snapshot ($self, %options) {
    return $self->latest_snapshot(await Regent::Observe::Snapshot->take($self, %options));
}

sub server ($self, $id) {
    return first { $_->id eq $id } $self->servers;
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

# Says something that a person should know, once, until there is something else to say about the topic.
sub alert ($self, $topic, $text, $level = 'warning') {
    return if !$self->log->is_news($topic, $text) || !defined $text;
    $self->log->$level($text);
    background($self->routes->alert($topic, $level, $text)) if !$self->policy->{observe};
    return;
}

sub shut_down ($self) {
    $self->lock->release;
    $_->stop for $self->all_nodes;
    return;
}

1;
