package Regent::Command;

use v5.26;
use warnings;
use experimental 'signatures';

# What the verbs share: options, the config, output, and getting a request to whoever manages the cluster.

use Getopt::Long ();
use Sys::Hostname 'hostname';
use Regent::Config;
use Regent::Config::Time 'duration';
use Regent::Operation::Manager::Ticket;
use Regent::Operation::Report qw(plan_lines report_subject summary_lines);
use Regent::Service::Control;
use Regent::Util::Async 'loop';
use Regent::Util::Error qw(error_kind error_text fail);
use Regent::Util::Json 'public_json';
use Regent::Util::Log;
use Regent::Util::Printable qw(printable printable_lines);

use Class::Tiny qw(verb source),
    {
    options => sub { {} },
    config  => sub ($self) { $self->load_config($self->single_conf) },
    };

use constant { USUAL_PLACE => '/etc/regent/clusters', LONGEST_REASON => 200 };

my %EXIT = (usage => 2, failed => 20, bug => 20);

sub flags          ($self)        { return }
sub most_arguments ($self)        { return 0 }
sub option         ($self, $name) { return $self->options->{$name} }

sub main ($self, @arguments) {
    STDOUT->autoflush(1);
    umask oct 77;
    my $exit = eval {
        $self->_parse(\@arguments);
        $self->option('help') ? show_help($self->source) : $self->run(@arguments);
    };
    my $error = $@;
    $self->{cluster}->shut_down if $self->{cluster};
    return $exit                if defined $exit;

    $exit = $EXIT{ error_kind($error) } // 1;
    print public_json({ error => error_text($error), exit => $exit }) if $self->option('json');
    $self->remark(error_text($error));
    return $exit;
}

sub show_help ($source) {
    require Pod::Usage;
    Pod::Usage::pod2usage(
        -input    => $source,
        -verbose  => 99,
        -sections => 'NAME|SYNOPSIS|DESCRIPTION|COMMANDS|OPTIONS|EXIT CODES',
        -exitval  => 'NOEXIT',
        -output   => \*STDOUT
    );
    return 0;
}

sub single_conf ($self) {
    my @files = $self->_named_files;
    return $files[0]                                       if @files == 1;
    fail(usage => 'name one config file with --conf FILE') if @files;

    my @usual = -d USUAL_PLACE ? _files_in(USUAL_PLACE) : ();
    return $usual[0] if @usual == 1;
    return fail(
        usage => 'name the config file with --conf FILE, or set REGENT_CONF: '
            . (
            @usual
            ? 'there are several in ' . USUAL_PLACE
            : 'there is none in ' . USUAL_PLACE . q{. 'regent init' writes one}
            )
    );
}

sub _named_files ($self) {
    return $self->option('conf')->@* if $self->option('conf');
    return length $ENV{REGENT_CONF} && !$self->option('conf-dir') ? $ENV{REGENT_CONF} : ();
}

sub _directories ($self) {
    return $self->option('conf-dir')->@* if $self->option('conf-dir');
    return !$self->_named_files && -d USUAL_PLACE && _files_in(USUAL_PLACE) > 1 ? USUAL_PLACE : ();
}

sub _files_in ($directory) {
    opendir my $listing, $directory or fail(usage => "cannot list $directory: $!");
    return map { "$directory/$_" } sort grep { /\A[^.].*\.cnf\z/s } readdir $listing;
}

# The files named by --conf, and the *.cnf in each --conf-dir.
sub config_files ($self) {
    return $self->single_conf if !$self->is_fleet;
    return $self->_named_files, map { _files_in($_) } $self->_directories;
}

sub is_fleet ($self) {
    my @files = $self->_named_files;
    return $self->{is_fleet} //= @files > 1 || !!$self->_directories;
}

sub loading_config ($self, $file) { return Regent::Config->loading($file, global => $self->option('global-conf')) }
sub load_config    ($self, $file) { return $self->loading_config($file)->get }

sub server_id ($self, $name) { return defined $name ? $self->config->find_server($name)->{id} : undef }

sub named_server ($self, $name) {
    return $self->server_id($name) // fail(usage => "name the server: regent ${\ $self->verb} SERVER");
}

# Who asks; and, for something that lasts, why and for how long.
sub signature ($self) {
    my ($seconds, $reason) = (duration('--for', $self->option('for')), $self->option('reason'));
    fail(usage => '--for takes a time above 0')                          if defined $seconds && !$seconds;
    fail(usage => '--reason takes at most ' . LONGEST_REASON . ' bytes') if length($reason // '') > LONGEST_REASON;
    return (by => ($ENV{SUDO_USER} // getpwuid($<) // $<) . '@' . hostname, reason => $reason, seconds => $seconds);
}

sub print_result ($self, $data, @lines) {
    print $self->option('json') ? public_json($data) : printable_lines(@lines);
    return;
}

sub remark ($self, $text) { return say {*STDERR} 'regent ', $self->verb, ': ', printable($text) }

# These two are most of what a command would compile, and one that only asks a monitor needs neither.
sub cluster ($self) {
    require Regent::Cluster;
    return $self->{cluster} //= Regent::Cluster->new(config => $self->config, log => $self->_new_log);
}

sub manager ($self) {
    require Regent::Operation::Manager;
    return $self->{manager} //= Regent::Operation::Manager->new(cluster => $self->cluster);
}

sub _new_log ($self) {
    my $file = $self->config->get('manager_log');
    return Regent::Util::Log->new(silent => 1) if !$file || !$self->changes_cluster || $self->option('dry-run');
    return Regent::Util::Log->new(file   => $file, level => $self->config->get('log_level'));
}

sub changes_cluster ($self)           { return 0 }
sub take_charge     ($self, $cluster) { return $cluster->lock->acquire->get }

# Hands the request to the monitor if one is running, and otherwise carries it out here.
sub request ($self, %request) {
    my $is_told;
    my $show = sub ($level, $text) {
        $is_told ||= $text =~ /\Atoo late/;
        print { $self->_dialogue } printable_lines(split /\n/, $text) if $level ne 'error';
    };
    my $monitor = Regent::Service::Control->reach($self->config->state_directory);
    my $manager = $monitor ? undef : $self->_local_manager(%request);
    my $ticket  = Regent::Operation::Manager::Ticket->new;

    my $is_interrupted;
    my $cancel = sub (@) {
        $is_interrupted = 1;
        $monitor ? $monitor->cancel : $show->(warning => $ticket->cancel('interrupted by a signal'));
    };
    my %signals = map { $_ => loop->attach_signal($_ => $cancel) } $request{dry_run} ? () : qw(INT TERM HUP);
    $manager->cluster->log->add_listener($show) if $manager && !$request{dry_run};

    my $answer =
        $monitor ? $monitor->ask(\%request, $request{dry_run} ? undef : $show) : $manager->handle(\%request, $ticket);
    my $result       = $answer->get;
    my $has_happened = ($result->{outcome} // 'done') =~ /\A(?:done|attention)\z/;
    $show->(warning => 'too late to cancel: it has been carried out') if $is_interrupted && $has_happened && !$is_told;
    $manager->when_reported->get                                      if $manager;
    loop->detach_signal($_, $signals{$_}) for keys %signals;
    return $result;
}

# Shows the plan; unless --dry-run, asks, and then runs exactly that plan. Returns the exit code.
sub operate ($self, $question, %request) {
    if ($self->option('dry-run') || !$self->option('yes')) {
        my $plan = $self->request(%request, dry_run => 1)->{plan};
        my $exit = $self->review($plan, $question);
        return $exit if defined $exit;
        %request = (%request, primary => $plan->{primary}, to => $plan->{winner}, $plan->%{qw(errant upto)});
    }
    return $self->print_record($self->request(%request));
}

# Returns an exit code if the plan is all that there is to be.
sub review ($self, $plan, $question) {
    if ($self->option('dry-run') || $plan->{refusals}->@*) {
        $self->print_result($plan, plan_lines($plan));
        return $plan->{refusals}->@* ? 1 : 0;
    }
    $self->confirm($question->($plan), plan_lines($plan)) if !$self->option('yes');
    return;
}

sub print_record ($self, $record) {
    $self->print_result($record, '', report_subject($self->config->name, $record), summary_lines($record));
    return $record->{exit};
}

sub confirm ($self, $question, @lines) {
    print { $self->_dialogue } printable_lines(@lines), printable("$question (yes/NO): ");
    my $answer = readline(*STDIN)
        // fail(refused => 'no answer, so nothing was changed. Use --yes to run without a question');
    fail(refused => 'nothing was changed') if $answer !~ /\A\s*y(?:es)?\s*\z/i;
    return;
}

sub _dialogue ($self) { return $self->option('json') ? *STDERR : *STDOUT }

sub _local_manager ($self, %request) {
    my $cluster = $self->cluster;
    $request{dry_run}
        or $cluster->store->claim_for_command
        or fail(refused => q{another Regent command is working on this cluster; wait for it, or run 'regent abort'});
    $cluster->memory->load->get;
    $self->take_charge($cluster) if $self->changes_cluster && !$request{dry_run};
    return $self->manager;
}

sub _parse ($self, $arguments) {
    my @problems;
    local $SIG{__WARN__} = sub ($problem) { push @problems, lcfirst $problem =~ s/\s+\z//r };
    my $parser = Getopt::Long::Parser->new(config => [qw(no_ignore_case no_auto_abbrev no_getopt_compat)]);
    $parser->getoptionsfromarray($arguments, $self->options, 'conf=s@', 'global-conf|global_conf=s', 'help|h',
        $self->flags);
    push @problems, "unexpected argument '$arguments->[-1]'" if @$arguments > $self->most_arguments;
    fail(usage => "$problems[0]. See 'regent ${\ $self->verb} --help'.") if @problems;
    return;
}

1;
