package Regent::CLI;

use v5.26;
use warnings;
use experimental 'signatures';

# `regent VERB`: finds the verb's module, and turns errors into messages and exit codes.

use Regent;
use Regent::Command;
use Regent::Util::Printable 'printable';
use List::Util 'first';
use Text::Levenshtein 'distance';

my @VERBS =
    qw(init check status monitor failover switch drain undrain roll add remove rejoin reopen repair abort pause resume history test-alert);

sub run ($class, @arguments) {
    my $verb = shift @arguments // '';
    ($verb, @arguments) = @arguments ? ($arguments[0], '--help') : '--help' if $verb eq 'help';
    if ($verb eq '--version') { say "regent $Regent::VERSION"; return 0 }
    return Regent::Command::show_help($0) if $verb =~ /\A(?:--help|-h)\z/;
    if (!grep { $_ eq $verb } @VERBS) {
        say {*STDERR} 'regent: ', printable(_why_unknown($verb)), ' Commands: ', join(', ', @VERBS),
            q{. See 'regent --help'.};
        return 2;
    }
    my $name   = $verb =~ s/(?:\A|-)(.)/\U$1/gr;
    my $module = "Regent/Command/$name.pm";
    require $module;
    return "Regent::Command::$name"->new(verb => $verb, source => $INC{$module})->main(@arguments);
}

sub _why_unknown ($verb) {
    return q{name a command first, as in 'regent status --conf FILE'.}                             if $verb !~ /\A[^-]/;
    return q{unknown command 'reload'. Run 'systemctl reload regent', or send the monitor SIGHUP.} if $verb eq 'reload';
    my $meant = first { length $verb < 20 && distance($verb, $_) <= 2 } @VERBS;
    return "unknown command '$verb'." . ($meant ? " Did you mean $meant?" : '');
}

1;
