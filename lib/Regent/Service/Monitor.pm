package Regent::Service::Monitor;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# The process that serves one cluster: its directory, its control socket, its signals, and a watcher that a
# reload replaces.

use Time::HiRes ();
use Regent::Cluster;
use Regent::Service::Control;
use Regent::Service::Watcher;
use Regent::Util::Async qw(background loop);
use Regent::Util::Error qw(error_text fail);
use Regent::Util::Log;

# `logging` holds further arguments for Regent::Util::Log; `etcd` the URLs of the etcd that managers share, if any.
use Class::Tiny qw(config watcher etcd), { policy => sub { {} }, logging => sub { {} } };

sub obey_signals ($self) {
    loop->attach_signal($_   => sub { $self->stop }) for qw(INT TERM);
    loop->attach_signal(HUP  => sub { background($self->reload) });
    loop->attach_signal(USR1 => sub { background($self->stop_when_idle) });
    return $self;
}

# $cluster is for a caller that has already claimed its directory.
async sub run ($self, $cluster = $self->_cluster($self->config)) {
    my $control  = $self->policy->{observe} ? undef : $self->_open_directory($cluster);
    my $election = $self->etcd && $self->_join_election($cluster);
    my $store    = $cluster->store;

    my $exit;
    while ($cluster) {
        $cluster->log->warning($_) for $cluster->config->warnings->@*;
        $self->watcher(Regent::Service::Watcher->new(cluster => $cluster, election => $election));
        $exit = await $self->watcher->run;
        $cluster->shut_down;
        $cluster = !$exit && !$self->{stopping} && delete $self->{next};
        $cluster->store($store) if $cluster;
    }
    await $election->leave if $election;
    $control->stop         if $control;
    $self->watcher->cluster->log->info('stopped');
    return $exit;
}

sub stop ($self) {
    $self->{stopping} = 1;
    return $self->watcher && $self->watcher->stop;
}

async sub stop_when_idle ($self) {
    await $self->watcher->manager->when_idle while $self->watcher->manager->operation;
    return $self->stop;
}

# A bad file leaves the old settings in force, and no operation or diagnosis is interrupted.
async sub reload ($self) {
    my $watcher = $self->watcher;
    my $cluster = eval {
        my $config = $self->config->reloaded;
        fail(usage => 'manager_workdir cannot change while the monitor runs')
            if $config->state_directory ne $self->config->state_directory;
        $self->_cluster($config);
    } // return $watcher->cluster->alert(reload => 'the old settings stay in force: ' . error_text($@), 'error');
    $watcher->cluster->alert(reload => undef);
    return if $cluster->config->is_like($self->config);

    await $watcher->manager->when_idle while $watcher->manager->operation;
    $cluster->learned_password($watcher->cluster->learned_password);
    $cluster->log->info('reloading ' . $self->config->file);
    $self->config($cluster->config);
    $self->{next} = $cluster;
    return $watcher->stop;
}

sub _cluster ($self, $config) {
    my $log = Regent::Util::Log->new(
        file  => $config->get('manager_log'),
        level => $config->get('log_level'),
        $self->logging->%*
    );
    return Regent::Cluster->new(config => $config, log => $log, policy => $self->policy);
}

sub _join_election ($self, $cluster) {
    require Regent::Service::Election;
    my $election = Regent::Service::Election->new(
        urls   => $self->etcd,
        config => $self->config,
        log    => $cluster->log,
        files  => $cluster->store
    );
    $cluster->store($election->store);
    return $election;
}

sub _open_directory ($self, $cluster) {

    # A command that runs without a monitor holds the directory for a moment.
    until ($cluster->store->claim) {
        fail(refused => 'another monitor is already running for ' . $cluster->name . ' on this host')
            if Regent::Service::Control->reach($self->config->state_directory);
        $cluster->log->info('waiting for a command to finish') if $cluster->log->is_news(claim => 1);
        Time::HiRes::sleep(0.05);
    }
    return Regent::Service::Control->serve($self->config->state_directory, sub { $self->watcher });
}

1;
