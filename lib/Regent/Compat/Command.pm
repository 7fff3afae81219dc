package Regent::Compat::Command;

use v5.26;
use warnings;
use experimental 'signatures';

# What the masterha_* commands share: MHA's way with flags, defaults, logs and prompts. They are front ends;
# every change to a server is made by Regent's own operations.

use File::Basename 'basename';
use Getopt::Long ();
use Regent;
use Regent::Command;
use Regent::Config;
use Regent::Util::Error qw(error_text fail);
use Regent::Util::Log;
use Regent::Util::Printable 'printable';

use Class::Tiny { options => sub { {} }, config => sub ($self) { $self->_load_config } };

# MHA declares death at the fourth failed ping, so a restart in place had three intervals.
my %DEFAULTS = (
    ping_interval     => 3,
    manager_workdir   => '/var/tmp',
    failover_grace    => sub ($server) { 3 * $server->{ping_interval} },
    failover_cooldown => 0,
    max_loss          => 'off',
    auto_rejoin       => 0,
);

sub main ($class, @arguments) {
    STDOUT->autoflush(1);
    my $self = $class->new;
    my $exit = eval {
        $self->_parse(\@arguments);
        return say(basename($0) . " version 0.58 (Regent $Regent::VERSION).") && 0 if $self->option('version');
        $self->option('help') ? Regent::Command::show_help($0) : $self->run(@arguments);
    };
    return $exit // $self->failed($@);
}

sub option ($self, $name, $default = undef) { return $self->options->{$name} // $default }

sub config_flags ($self) { return qw(conf=s global_conf=s) }

sub failed ($self, $error) {
    say {*STDERR} log_line(error => undef, 'Got ERROR: ' . printable(error_text($error)));
    return 1;
}

sub log_line ($level, $, $text) {
    return localtime() . " - [$level]" . ($level eq 'error' ? '[Regent, ln0]' : '') . " $text";
}

sub new_log ($self, $file) {
    return Regent::Util::Log->new(file => $file, level => $self->config->get('log_level'), format => \&log_line);
}

sub label ($self, $id) {
    my $server = $self->config->find_server($id);
    return "$server->{hostname}($server->{ip}:$server->{port})";
}

sub read_answer ($self, $prompt) {
    print $prompt;
    return (readline(*STDIN) // fail(declined => 'there was no answer')) =~ s/\s+\z//r;
}

sub agrees ($self, $question) { return $self->read_answer("$question (yes/NO): ") =~ /\Ay/i }

sub config_file ($self) { return $self->option('conf') // fail(usage => '--conf=FILE is required') }

sub _load_config ($self) {
    my %overrides = (manager_workdir => $self->option('workdir'), manager_log => $self->option('log_output'));
    my $global    = $self->option('global_conf');
    delete @overrides{ grep { !defined $overrides{$_} } keys %overrides };
    return Regent::Config->load(
        $self->config_file,
        global    => $global && !-e $global ? '/dev/null' : $global,
        defaults  => \%DEFAULTS,
        overrides => \%overrides
    );
}

# Unknown flags stay in the list, and most commands ignore them.
sub _parse ($self, $arguments) {
    Getopt::Long::Parser->new(config => ['pass_through'])
        ->getoptionsfromarray($arguments, $self->options, qw(help version), $self->flags);
    return;
}

1;
