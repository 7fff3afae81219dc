package Regent::Compat::Switch;

use v5.26;
use warnings;
use experimental 'signatures';

# masterha_master_switch, for a dead primary and for a live one. Every question comes before any change.

use parent 'Regent::Compat::Run';

use List::Util 'max';
use Regent::Compat::Rules qw(against_failover against_filters against_health);
use Regent::Config;
use Regent::Decide::Switch 'blocker_text';
use Regent::Decide::Topology 'is_up';
use Regent::Operation::Manager;
use Regent::Util::Async 'loop';
use Regent::Util::Error 'fail';

use Class::Tiny { manager => sub ($self) { Regent::Operation::Manager->new(cluster => $self->cluster) } };

sub flags ($self) {
    return $self->common_flags, $self->failover_flags,
        qw(master_state=s orig_master_is_new_slave flush_tables=i running_updates_limit=i running_seconds_limit=i skip_lock_all_tables);
}

sub is_interactive ($self) { return $self->option(interactive => 1) }

sub log_file ($self) {
    return $self->is_interactive || $self->option('master_state') eq 'alive' ? undef : $self->SUPER::log_file;
}

sub run ($self, @unknown) {
    my $state = $self->option(master_state => '');
    fail(usage => '--master_state must be dead or alive') if $state !~ /\A(?:dead|alive)\z/;
    my $exit = $state eq 'dead' ? $self->_dead : $self->_alive(@unknown);
    $self->clean_up;
    return $exit;
}

sub _dead ($self) {
    my $dead = $self->_named_primary;
    $dead->{ssh} = 0 if !$self->option(ssh_reachable => 2);
    setpgrp if !$self->is_interactive;
    $self->_take_charge;
    $self->status_file->write_state(50, $dead->{hostname});
    my $resumed = $self->manager->finish_journal->get;
    return $self->_finish($resumed) if $resumed && $resumed->{opened} && $resumed->{primary} eq $dead->{id};

    my ($survey, $primary) = $self->discover($self->cluster->snapshot(patience => 3)->get);
    $self->refuse_if($primary->{id} ne $dead->{id} ? "the primary is $primary->{id}, not $dead->{id}" : ());
    $self->refuse_if(against_failover($survey, $primary), $self->against_error_flag);
    $self->clear_flags if $self->option('ignore_last_failover');
    my %request = (action => 'failover', primary => $dead->{id}, skip_repoint => $self->option('skip_change_master'));
    my $plan    = $self->manager->handle({ %request, dry_run => 1 })->get->{plan};
    $self->_insist('Master ' . $self->label($dead->{id}) . ' is dead. Proceed?');
    $self->refuse_if($self->against_recent_failover);

    $self->begin_failover;
    my $record = eval { $self->_carry_out(%request, to => $self->_agree_on_winner($plan, %request)) } // do {
        my $error = $@;
        $self->flag_file('error')->touch;
        die $error;
    };
    return $self->_finish($record);
}

sub _finish ($self, $record) {
    $self->manager->when_reported->get;
    my $exit = $self->conclude($record);
    $self->linger(51, 'wait_on_failover_error') if $exit && !$self->is_interactive && $record->{kind} eq 'failover';
    return $exit;
}

sub _named_primary ($self) {
    my $host = $self->option('dead_master_host') // fail(usage => '--dead_master_host is required');
    my $ip   = $self->option('dead_master_ip')   // (Regent::Config::addresses_of($host))[0] // '';
    my $port = $self->option(dead_master_port => 3306);
    say "--dead_master_ip=<dead_master_ip> is not set. Using $ip."       if !defined $self->option('dead_master_ip');
    say "--dead_master_port=<dead_master_port> is not set. Using $port." if !defined $self->option('dead_master_port');
    my ($server) = grep { "@$_{qw(hostname ip port)}" eq "$host $ip $port" } $self->config->servers->@*;
    return $server // fail(usage => "$host($ip:$port) is not a configured server");
}

sub _alive ($self, @unknown) {
    push @unknown, map { "--$_" } grep { defined $self->option($_) } map { s/[|=].*//r } $self->failover_flags;
    return say("Unknown options: @unknown") && 1 if @unknown;
    $self->_take_charge;
    $self->manager->finish_journal->get;
    my ($survey, $primary) = $self->discover($self->cluster->snapshot(patience => 3)->get);
    $self->refuse_if(map { "$_->{id} is dead" } grep { !is_up($_) } $survey->{servers}->@*);
    my $lag = $self->option(seconds_behind_master => 30);
    $self->refuse_if(
        against_failover($survey, $primary),
        against_filters($survey, $primary),
        against_health($survey, $primary, $lag)
    );
    $self->_flush_tables($primary->{id});

    my %request = (
        action      => 'switch',
        primary     => $primary->{id},
        wait        => max(1, $lag),
        detach_old  => !$self->option('orig_master_is_new_slave'),
        skip_lock   => $self->option('skip_lock_all_tables'),
        blocker_age => 1 + $self->option(running_updates_limit => 1),
    );
    my $plan = $self->manager->handle({ %request, dry_run => 1 })->get->{plan};
    $self->refuse_if(map { blocker_text($_) } grep { $_->{kind} =~ /write\z/ } $plan->{blockers}->@*);
    $request{to} = $self->_agree_on_winner($plan, %request) // $plan->{winner};
    $self->_refuse_long_statements($request{to});
    return 0 if $self->option('check_only');

    $self->_insist('No master_ip_online_change_script is set, so nothing tells the clients. Go on?')
        if !$self->config->find_server($request{to})->{master_ip_online_change_script};
    return $self->_finish($self->_carry_out(%request));
}

sub _flush_tables ($self, $id) {
    my $flush = $self->option(flush_tables => 2);
    $flush = $self->read_answer(
        'Flush the tables on ' . $self->label($id) . ' first? It shortens the write block. (YES/no): ') !~ /\An/i
        if $flush == 2 && $self->is_interactive;
    return if !$flush;
    my $server = $self->cluster->server($id);
    return $self->cluster->lock->log_in($server)->then(sub (@) { $server->flush_tables })->else(
        sub ($error, @) {
            $server->release_write_lock->then(sub (@) { Future->fail($error) });
        }
    )->get;
}

sub _refuse_long_statements ($self, $id) {
    my ($server, $limit) = ($self->cluster->server($id), $self->option(running_seconds_limit => 10));
    my $activity = $self->cluster->lock->log_in($server)->then(sub (@) { $server->activity })->get;
    return $self->refuse_if(
        map  { "session $_->{id} has run for $_->{time} s on $id" }
        grep { $_->{command} ne 'Sleep' && $_->{time} >= $limit } $activity->{sessions}->@*
    );
}

# Returns the forced choice, if there is one.
sub _agree_on_winner ($self, $plan, %request) {
    my $to     = $self->chosen_server;
    my $replan = sub {
        $plan = $self->manager->handle({ %request, to => $to, dry_run => 1 })->get->{plan} if $to;
        $self->refuse_if(map { $_->{text} } $plan->{refusals}->@*);
        $self->log->warning("$_->{text}. $_->{remedy}") for $plan->{warnings}->@*;
        $self->label($plan->{winner});
    };
    my $new = $replan->();
    return $to if !$self->is_interactive || $self->option('check_only') && $request{action} eq 'switch';
    return $plan->{winner}
        if $self->agrees('Starting master switch from ' . $self->label($plan->{primary}) . " to $new?");

    $self->_insist('Continue?');
    $self->options->@{qw(new_master_host new_master_port)} = ($self->read_answer('Enter new master host name: '), 3306);
    $to = $self->chosen_server;
    $self->_insist('Master switch to ' . $replan->() . '. OK?');
    return $to;
}

sub _insist ($self, $question) {
    return !$self->is_interactive || $self->agrees($question) || fail(declined => 'stopped at your request');
}

sub _take_charge ($self) {
    $self->claim;
    return $self->cluster->lock->acquire->get;
}

# The locks may have lapsed while a question was open.
sub _carry_out ($self, %request) {
    $self->cluster->lock->release if $self->is_interactive;
    $self->cluster->lock->acquire->get;
    loop->attach_signal($_ => sub (@) { $self->manager->cancel('interrupted by a signal') }) for qw(INT TERM HUP QUIT);
    return $self->manager->handle(\%request)->get;
}

1;
