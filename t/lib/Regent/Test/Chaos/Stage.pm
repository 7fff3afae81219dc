package Regent::Test::Chaos::Stage;

use v5.26;
use warnings;
use experimental 'signatures';

# The cluster that a chaos run plays on, with its managers. It lasts from round to round, until one breaks it.

use Cpanel::JSON::XS  qw(decode_json encode_json);
use Regent::Test::Lab ();
use Regent::Test::Sandbox;
use Regent::Test::Util qw(has_ended);

# `rows` are the ids that it held after the last round. `is_changed` says that the monitor is not the usual one.
use Class::Tiny qw(host_timeout software gtid strict box monitor primary is_green is_changed),
    {
    lab      => sub { Regent::Test::Lab->new },
    rows     => sub { [] },
    stranger => sub ($self) { $self->box->add_stranger },
    };

sub BUILD ($self, $) {
    my $box = Regent::Test::Sandbox->new(
        $self->%{qw(software gtid)},
        lab      => $self->lab,
        disks    => 1,
        workers  => 2,
        semisync => $self->strict ? 1 : 0,

        # A replica is not told that its source has lost power, and would wait a minute.
        options => { slave_net_timeout => 4 },
    );
    $self->box($box);
    $self->primary(($box->databases)[0]);
    my $trouble = $self->hook_trouble;
    $self->{settings} = {
        failure_timeout   => 1.5,
        host_timeout      => $self->host_timeout,
        lock_timeout      => 3,
        hook_timeout      => 2,
        failover_cooldown => 0,
        self_fence        => $self->strict ? 0 : 1,
        repl_password     => $box->repl_password,
        map { $box->hook($_, "[ ! -e $trouble ] || . $trouble") }
            qw(master_ip_failover_script master_ip_online_change_script)
    };
    $self->configure;
    $self->monitor($self->adopt($box->monitor));
    return;
}

sub databases ($self) { return $self->box->databases }

# Shell code in this file runs in each address hook.
sub hook_trouble ($self) { return $self->box->directory->child('hook-trouble') }

sub configure ($self, %settings) {
    $self->box->settings({ $self->{settings}->%*, %settings });
    $self->is_changed(1) if %settings;
    return $self->box->write_config;
}

# Makes a manager's output part of the news.
sub adopt ($self, $process) {
    push $self->{managers}->@*, { process => $process, seen => 0 };
    return $process;
}

sub start_monitor ($self, %options) {
    $self->is_changed(1) if %options;
    return $self->monitor($self->adopt($self->box->start_regent('monitor', \%options)));
}

# %options: settings, and those of Regent::Test::Process.
sub replace_monitor ($self, %options) {
    $self->monitor->stop;
    $self->configure((delete $options{settings} // {})->%*);
    return $self->start_monitor(%options)->await_output(qr/watching/);
}

sub status ($self) {
    my $status = $self->box->regent('status', '--json');
    $self->is_green($status->exit_code == 0);
    return $status->json;
}

# What the managers have said since forget_news.
sub news ($self) {
    return join '', map { substr $_->{process}->stderr, $_->{seen} } $self->{managers}->@*;
}

sub forget_news ($self) {
    my @running = grep { $_->is_running } map { $_->{process} } $self->{managers}->@*;
    return $self->{managers} = [map { { process => $_, seen => length $_->stderr } } @running];
}

# The records that any manager has written since the last call. A verdict may be rewritten later.
sub new_records ($self) {
    my @files = glob $self->box->directory . '/*/*.regent/history-*.json';
    my @new   = grep { !$self->{has_read}{s{.*/}{}r}++ } @files;
    return map { decode_json(Path::Tiny::path($_)->slurp_raw) } @new;
}

sub isolate ($self, $database, $direction = 'both') {
    my @hosts = map { $_->host } $self->box->others($database);
    return $self->lab->cut($database->host, $direction, $self->lab->manager, @hosts);
}

sub heal ($self) {
    my @powered = grep { $_->sshd_pid } map { $_->host } $self->databases;
    return $self->lab->heal($self->lab->manager, @powered);
}

# Thaws, boots and starts whatever does not run.
sub revive ($self) {
    $_->crash for grep { $_->pid && has_ended($_->pid) } $self->databases;
    $_->thaw  for grep { $_->pid } $self->databases;
    my @down = grep { !$_->pid } $self->databases;
    $self->lab->boot_host($_) for grep { !$_->host->sshd_pid } @down;
    $_->launch      for @down;
    $_->await_start for @down;
    return;
}

sub logs ($self) {
    my $box  = $self->box;
    my @text = ("== The managers\n", $self->news, "== Status\n", eval { $box->regent('status')->output } // $@);
    for my $database ($self->databases) {
        my $log = $database->directory->child('error.log')->slurp;
        push @text, "== $database\n", length $log > 8000 ? substr $log, -8000 : $log;
        push @text, eval { encode_json($database->replication // {}) . "\n" } // $@ if $database->pid;
    }
    push @text, "== $_\n", $_->slurp
        for grep { $_->exists } map { $box->state_dir->child("$_.json") } qw(state journal);
    return @text;
}

sub DEMOLISH ($self, @) { return $self->box && $self->box->stop }

1;
